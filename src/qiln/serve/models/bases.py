"""An adapter or a trained head that the operator names is served on its base model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qiln.checkpoint.hub import Hub
from qiln.checkpoint.layout import is_head
from qiln.pipeline.adapter_as_model import adapter_and_base
from qiln.serve.models.offer import Offer
from qiln.store.library import source_of


def on_their_bases(offers: Sequence[Offer]) -> list[Offer]:
    """A head joins its encoder if that is named, or else the first head of that encoder."""
    result = list(map(_on_its_base, offers))
    pairs = zip(result, offers, strict=True)
    for head in [new for new, old in pairs if new is not old and is_head(old.arguments["model"])]:
        same = [offer for offer in result if _loaded_as(offer) == _loaded_as(head)]
        host = min(same, key=lambda offer: offer.adapter is not None)
        if host.name != head.name and not head.aliases:
            result[result.index(host)] = host.given({"adapters": head.arguments["adapters"]})
            result.remove(head)
    return result


def _on_its_base(offer: Offer) -> Offer:
    hub = Hub.among(offer.arguments)
    if offer.ollama or not (found := adapter_and_base(offer.arguments["model"], hub)):
        return offer
    source, base, revision = found
    own = {"model": base, "revision": revision, "adapters": {offer.name: source}}
    return replace(offer.given(own), adapter=offer.name)


def _loaded_as(offer: Offer) -> dict[str, Any]:
    given = {k: v for k, v in offer.arguments.items() if k != "adapters" and v is not None}
    return {**given, "model": source_of(given["model"])}
