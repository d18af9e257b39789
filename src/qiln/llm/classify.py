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
    probs: Floats  # what transformers' pipeline makes of the logits
    problem_type: str = ""  # as in config.json, which decides that


class ClassifyJob(PooledJob):
    task = "classify"

    def classified(self, rows: Iterable[Floats]) -> list[Classification]:
        poolings = map(self._pooler.pooling_of, self._adapters)
        return [
            Classification(
                own.labels[int(row.argmax())],
                row,
                own.labels,
                probabilities(row, own.problem_type),
                own.problem_type,
            )
            for row, own in zip(rows, poolings, strict=True)
        ]


class RerankJob(PooledJob):
    task = "rerank"
    argument = "documents"

    def scores(self, rows: Iterable[Floats]) -> Floats:
        return np.fromiter((row[0] for row in rows), np.float32, len(self))


def probabilities(logits: Floats, problem_type: str = "") -> Floats:
    """The softmax; the sigmoid of a lone label or of independent ones; a regression's values."""
    if problem_type == "regression":
        return logits
    scores = logits.astype(np.float64)
    alone = problem_type == "multi_label_classification" or len(scores) == 1
    total = np.logaddexp(scores, 0) if alone else np.logaddexp.reduce(scores)
    return np.asarray(np.exp(scores - total), np.float32)


def paired(query: str, documents: Any) -> list[Text]:
    listed = list_texts(documents, "documents")
    if not all(isinstance(text, str) for text in (query, *listed)):
        raise RequestError("rerank takes a text as its query, and a list of texts as its documents")
    return [(query, cast(str, document)) for document in listed]
