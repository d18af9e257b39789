"""Hands a fitted adapter to the native runtime."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qiln import _native
from qiln.errors import AdapterError
from qiln.lora import Adapter, LoraPair, OwnWeights
from qiln.runner import Floats
from qiln.tensor import raw_bytes

_NOTHING = np.empty(0, np.float32)


def native_adapter(
    model: _native.Model, adapter: Adapter, sites: Mapping[str, int], narrow: str | None
) -> _native.Adapter:
    if unknown := {*adapter.pairs, *adapter.own} - sites.keys():
        raise AdapterError(f"the model has no {min(unknown)}; the adapter is for another one")
    loras = [_factors(sites[name], pair) for name, pair in adapter.pairs.items()]
    own = [_own_weights(sites[name], weights) for name, weights in adapter.own.items()]
    return _native.Adapter(model, loras, narrow, own, adapter.labels is not None)


def blank_missing_outputs(logits: Floats, chunks: Iterable[tuple[int, int]]) -> None:
    """Given each chunk's rows and width, makes sure that no row can choose another's token."""
    first = 0
    for rows, width in chunks:
        logits[first : first + rows, width:] = -np.inf
        first += rows


def _factors(site: int, pair: LoraPair) -> Any:
    a, b = pair.a, pair.b
    if a.dtype != b.dtype:
        a, b = a.astype(np.float32), b.astype(np.float32)
    return site, len(a), pair.scale, a.dtype.name, raw_bytes(a), raw_bytes(b)


def _own_weights(site: int, own: OwnWeights) -> Any:
    rows = _NOTHING if own.rows is None else own.rows
    vectors = (
        _NOTHING if vector is None else np.ascontiguousarray(vector, np.float32)
        for vector in (own.magnitudes, own.bias, own.added_bias, own.gain)
    )
    indices = [] if own.indices is None else own.indices.tolist()
    return site, own.size, indices, rows.dtype.name, raw_bytes(rows), *vectors
