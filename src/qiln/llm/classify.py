"""Classifying, and reranking, which is classifying pairs with a single label."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from qiln.errors import RequestError
from qiln.llm.pooled import PooledJob
from qiln.llm.texts import Text, list_texts
from qiln.runner import Floats


@dataclass(frozen=True, eq=False)
class Classification:
    label: str  # the one with the highest score
    logits: Floats  # a raw score for each of `labels`
    labels: tuple[str, ...]


class ClassifyJob(PooledJob):
    task = "classify"

    def classified(self, rows: Iterable[Floats]) -> list[Classification]:
        own = self._pooler.info.pooling.labels
        labels = ((adapter and adapter.label_names) or own for adapter in self._adapters)
        return [
            Classification(names[int(row.argmax())], row, names)
            for row, names in zip(rows, labels, strict=True)
        ]


class RerankJob(PooledJob):
    task = "rerank"
    argument = "documents"

    def scores(self, rows: Iterable[Floats]) -> Floats:
        return np.fromiter((row[0] for row in rows), np.float32, len(self))


def paired(query: str, documents: Any) -> list[Text]:
    listed = list_texts(documents, "documents")
    if not all(isinstance(text, str) for text in (query, *listed)):
        raise RequestError("rerank takes a text as its query, and a list of texts as its documents")
    return [(query, cast(str, document)) for document in listed]
