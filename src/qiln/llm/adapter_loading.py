"""From a PEFT folder to a live adapter, with its own tokenizer, stop tokens and labels."""

import os
from typing import TYPE_CHECKING

from msgspec import Struct

from qiln.checkpoint.hub import Hub
from qiln.engine.adapters import AdapterTable
from qiln.engine.requests.intake import Intake, Sight
from qiln.info import ModelInfo
from qiln.llm.classifier_adapters import refuse_classifier_on_embedder, with_labels
from qiln.llm.embedder_adapters import own_pooling
from qiln.lora import Adapter
from qiln.tokenizer.stop_tokens import stop_ids

if TYPE_CHECKING:
    from qiln.adapters.reader import AdapterSource


class AdapterLoader(Struct, frozen=True):
    table: AdapterTable
    info: ModelInfo
    base: Intake
    template: str | os.PathLike[str] | None  # the caller's, which wins over an adapter's
    hub: Hub

    def load(self, name: str, source: "AdapterSource", drop_missing_layers: bool) -> None:
        from qiln.adapters.reader import read_adapter
        from qiln.tokenizer.adapted import with_own_text

        refuse_classifier_on_embedder(source, self.info, self.hub)
        adapter = read_adapter(
            source, self.info, hub=self.hub, drop_missing_layers=drop_missing_layers, live=True
        )
        adapter = with_own_text(adapter, self.base.tokenizer, self.info)
        pooling = with_labels(own_pooling(adapter, self.info), adapter, self.info)
        self.table.load(name, adapter, self._own_intake(adapter), pooling)

    def _own_intake(self, adapter: Adapter) -> Intake | None:
        own = adapter.tokenizer, adapter.vocab_size, adapter.stop_ids
        if own == (None, None, None) and not adapter.no_pictures:
            return None
        sight = Sight(why_not=adapter.no_pictures) if adapter.no_pictures else self.base.sight
        tokenizer = adapter.tokenizer or self.base.tokenizer
        size = adapter.vocab_size or self.base.vocab_size
        stops = self.base.stop_ids if adapter.stop_ids is None else adapter.stop_ids
        if adapter.tokenizer and self.template is not None:
            tokenizer = adapter.tokenizer.with_template(self.template)
            stops = stop_ids(stops, tokenizer, size)
        return Intake(tokenizer, self.base.ctx_len, size, stops, sight, self.base.rules)
