"""What both adapter classes do: fetch an adapter, and check it against the model."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from QEfficient._target import PathLike
from QEfficient.transformers.models.modeling_auto import QEFFAutoModelForCausalLM
from qiln.adapters.reader import AdapterTensors, fetch_adapter, read_adapter
from qiln.checkpoint.overrides import LAYER_COUNT
from qiln.errors import AdapterError


@dataclass(frozen=True)
class CheckedAdapter:
    source: AdapterTensors  # a copy, which later changes to the caller's files or tensors miss
    digest: str
    rank: int
    modules: frozenset[str]


class ModelWithAdapters(QEFFAutoModelForCausalLM):
    @property
    def _is_shortened(self) -> bool:
        return any(name in LAYER_COUNT for name in self._origin.overrides)

    def _checked(
        self,
        model_id: PathLike | AdapterTensors,
        name: str,
        weights: Any = None,
        config: Any = None,
    ) -> CheckedAdapter:
        if not isinstance(name, str) or not name:
            raise AdapterError(f"an adapter's name must be text, not {name!r}")
        origin = None
        if weights is None or config is None:
            saved = fetch_adapter(model_id, hub=replace(self._origin.hub, revision=None))
            origin = saved.origin
            weights = saved.tensors if weights is None else weights
            config = saved.config if config is None else config
        given = AdapterTensors(config, weights)
        source = AdapterTensors(deepcopy(dict(given.config)), given.copied_tensors(), origin)
        with self._origin.reading():
            fitted = read_adapter(source, self._info, drop_missing_layers=self._is_shortened)
        modules = (site.module for site in self._info.sites if site.name in fitted.pairs)
        return CheckedAdapter(
            source,
            fitted.digest,
            max(len(pair.a) for pair in fitted.pairs.values()),
            frozenset(module.rpartition(".")[2] for module in modules),
        )
