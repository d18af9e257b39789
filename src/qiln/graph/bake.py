"""Puts a fixed set of LoRA adapters into a model, for targets that cannot load them live."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import AdapterError
from qiln.graph import ops
from qiln.graph.fields import rewrite, with_float32_settings
from qiln.info import BakedAdapter, Site
from qiln.lora import Adapter, LoraPair
from qiln.tensor import Tensor


def bake_adapters(model: ops.BlockModel, adapters: Mapping[str, Adapter]) -> ops.BlockModel:
    """The adapters get the `lora_ids` 1, 2, ... in their order here."""
    if not adapters:
        return model
    if model.info.adapters:
        raise AdapterError("the graph already holds adapters; export again with all of them")
    sites = {site.name: site for site in model.info.sites}
    for name, adapter in adapters.items():
        for site_name, pair in adapter.pairs.items():
            if site_name not in sites or not _fits(pair, sites[site_name]):
                raise AdapterError(f"the adapter {name!r} does not fit this model at {site_name}")

    def with_bank(item: Any) -> Any:
        if not isinstance(item, ops.Projection | ops.Embed):
            return item
        pairs = [adapter.pairs.get(item.site) for adapter in adapters.values()]
        return replace(item, lora=_bank(sites[item.site], [None, *pairs])) if any(pairs) else item

    baked = tuple(BakedAdapter(name, adapter.digest) for name, adapter in adapters.items())
    graphs = {name: rewrite(each, with_bank) for name, each in model.ops.items()}
    return ops.BlockModel(replace(model.info, adapters=baked), graphs)


def _fits(pair: LoraPair, site: Site) -> bool:
    rank, (outputs, inputs) = len(pair.a), site.shape
    return pair.a.shape == (rank, inputs) and pair.b.shape == (outputs, rank)


def _bank(site: Site, pairs: Sequence[LoraPair | None]) -> ops.LoraBank:
    rank = max(len(pair.a) for pair in pairs if pair)
    downs, ups = [p.a if p else None for p in pairs], [p.b if p else None for p in pairs]
    a = _stack(f"{site.name}.lora_a", downs, (rank, site.shape[1]))
    b = _stack(f"{site.name}.lora_b", ups, (site.shape[0], rank))
    scales = tuple(float(pair.scale) if pair else 0.0 for pair in pairs)
    return with_float32_settings(ops.LoraBank(a, b, scales))


def _stack(name: str, matrices: Sequence[NDArray[Any] | None], shape: tuple[int, int]) -> Tensor:
    def read() -> NDArray[np.float32]:
        stack = np.zeros((len(matrices), *shape), np.float32)
        for row, matrix in zip(stack, matrices, strict=True):
            if matrix is not None:
                row[: matrix.shape[0], : matrix.shape[1]] = matrix
        return stack

    return Tensor(name, (len(matrices), *shape), "float32", read)
