"""Trained heads that the operator names share one loaded encoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qiln.adapters.head import read_head
from qiln.checkpoint.hub import Hub
from qiln.checkpoint.layout import is_head
from qiln.serve.models.offer import Offer
from qiln.store.library import source_of


def sharing_encoders(offers: Sequence[Offer]) -> list[Offer]:
    """A head becomes an adapter of its encoder if that is named, or else of the first such head."""
    result = list(map(_on_its_encoder, offers))
    for head in [offer for offer, given in zip(result, offers, strict=True) if offer is not given]:
        same = [offer for offer in result if _loaded_as(offer) == _loaded_as(head)]
        host = min(same, key=lambda offer: offer.adapter is not None)
        if host.name != head.name and not head.aliases:
            result[result.index(host)] = host.given({"adapters": head.arguments["adapters"]})
            result.remove(head)
    return result


def _on_its_encoder(offer: Offer) -> Offer:
    arguments = offer.arguments
    if not is_head(folder := arguments.get("model")) or arguments.get("revision"):
        return offer
    encoder, revision = read_head(folder).encoder(Hub(cache_dir=arguments.get("cache_dir")))
    own = {"model": encoder, "revision": revision, "adapters": {offer.name: folder}}
    return replace(offer.given(own), adapter=offer.name)


def _loaded_as(offer: Offer) -> dict[str, Any]:
    given = {k: v for k, v in offer.arguments.items() if k != "adapters" and v is not None}
    return {**given, "model": source_of(given["model"])}
