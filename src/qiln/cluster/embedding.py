"""Embeds a file's texts on a Ray cluster, with one engine in each actor."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import tee
from typing import Any

from qiln.batch.embedding import embed_in_order
from qiln.batch.records import Item, Outcome
from qiln.cluster.batch import RequestWorker, generate_in_order


def embed_on_ray(
    address: str, settings: Mapping[str, Any], items: Iterable[Item], **llm_arguments: Any
) -> Iterator[tuple[Item, Outcome]]:
    sent, answered = tee(items)
    requests: Iterable[Any] = ((settings, item) for item in sent)
    outcomes = generate_in_order(address, requests, worker=_EmbeddingWorker, **llm_arguments)
    return ((item, outcome) for outcome, item in zip(outcomes, answered, strict=True))


class _EmbeddingWorker(RequestWorker):
    def _generate(self, requests: Iterable[Any]) -> list[Outcome]:
        settings, items = zip(*requests, strict=True)
        return [outcome for _, outcome in embed_in_order(self._llm, settings[0], items)]
