"""`LLM`'s adapters: the package that they need, and loading each with its tokenizer and labels."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from qiln.adapters.reader import AdapterSource, read_adapter
from qiln.checkpoint.hub import Hub
from qiln.checkpoint.layout import is_head
from qiln.engine.requests.intake import Intake, Sight
from qiln.errors import AdapterError, UnsupportedError
from qiln.info import ModelInfo
from qiln.llm.classifier_adapters import (
    AS_CLASSIFIER,
    needs_classifier,
    refuse_classifier_on_embedder,
    with_labels,
)
from qiln.llm.embedder_adapters import own_pooling, pooling_overrides
from qiln.llm.requests import Requests
from qiln.lora import Adapter
from qiln.options import Options
from qiln.pipeline import prepare, stage_of
from qiln.store.artifacts import Package
from qiln.tokenizer.adapted import with_own_text
from qiln.tokenizer.stop_tokens import stop_ids


def prepare_with_adapters(
    model: Any,
    options: Options,
    hub: Hub,
    adapters: Mapping[str, Any],
    config_overrides: Mapping[str, Any] | None,
    tokenizer: Any,
) -> tuple[Package, Options, Mapping[str, Any]]:
    """The package, the options to open it with, and the adapters that are left to load live."""
    heads = {name: source for name, source in adapters.items() if is_head(source)}
    loras = {name: source for name, source in adapters.items() if name not in heads}
    live = options.target == "cpu"  # heads are live on every target
    baked = None if live else loras or None
    prepared = partial(prepare, model, options, hub=hub, adapters=baked, tokenizer=tokenizer)
    overrides = config_overrides
    while True:
        package, resolved = prepared(config_overrides=overrides)
        package.info.require_whole_model()
        needed = _overrides_for(loras, package.info, hub, live) if not stage_of(model) else {}
        if needed.items() <= (overrides or {}).items():
            return package, resolved, {**loras, **heads} if live else heads
        overrides = {**(overrides or {}), **needed}


def _overrides_for(
    loras: Mapping[str, Any], info: ModelInfo, hub: Hub, live: bool
) -> Mapping[str, Any]:
    if loras and needs_classifier(info, loras, hub):
        return AS_CLASSIFIER
    return pooling_overrides(info, loras, hub) if loras and live else {}


@dataclass(frozen=True, eq=False, repr=False)
class AdapterLoader:
    info: ModelInfo
    requests: Requests
    target: str
    takes_loras: bool
    template: str | os.PathLike[str] | None  # the caller's, which wins over an adapter's
    hub: Hub

    def load(
        self, name: str, source: AdapterSource, drop_missing_layers: bool, owner: object
    ) -> None:
        self.requests.worker.check_alive()
        if not isinstance(name, str) or not name:
            raise AdapterError(f"an adapter's name must be a text that is not empty, not {name!r}")
        if is_head(source):
            from qiln.llm.heads import load_head
            from qiln.llm.pooled import Pooler

            head = load_head(source, Pooler(self.info, self.requests), owner)
            self.requests.adapters.add(name, head)
        else:
            self._load_lora(name, source, drop_missing_layers)

    def _load_lora(self, name: str, source: AdapterSource, drop_missing_layers: bool) -> None:
        if not self.takes_loras:
            raise UnsupportedError(
                f"the {self.target} target cannot load adapters while it runs; "
                "build them in, with LLM(checkpoint, target=..., adapters={name: source})"
            )
        refuse_classifier_on_embedder(source, self.info, self.hub)
        adapter = read_adapter(
            source, self.info, hub=self.hub, drop_missing_layers=drop_missing_layers, live=True
        )
        base = self.requests.intake_for(None)
        adapter = with_own_text(adapter, base.tokenizer, self.info)
        pooling = with_labels(own_pooling(adapter, self.info), adapter, self.info)
        self.requests.adapters.load(name, adapter, self._own_intake(adapter, base), pooling)

    def _own_intake(self, adapter: Adapter, base: Intake) -> Intake | None:
        own = adapter.tokenizer, adapter.vocab_size, adapter.stop_ids
        if own == (None, None, None) and not adapter.no_pictures:
            return None
        sight = Sight(why_not=adapter.no_pictures) if adapter.no_pictures else base.sight
        tokenizer = adapter.tokenizer or base.tokenizer
        size = adapter.vocab_size or base.vocab_size
        stops = base.stop_ids if adapter.stop_ids is None else adapter.stop_ids
        if adapter.tokenizer and self.template is not None:
            tokenizer = adapter.tokenizer.with_template(self.template)
            stops = stop_ids(stops, tokenizer, size)
        return Intake(tokenizer, base.ctx_len, size, stops, sight, base.rules)
