"""How well a head did on held-out rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qiln.runner import Floats
from qiln.training.logistic import Classes

SURE = 0.9
_CONFUSIONS = 10


@dataclass(frozen=True)
class LabelScore:
    label: str
    rows: int
    precision: float | None  # None if it was never chosen
    recall: float | None  # None if no row of it was held out


@dataclass(frozen=True)
class Confusion:
    label: str
    taken_for: str
    rows: int


@dataclass(frozen=True)
class Scores:
    rows: int
    held_out: int
    accuracy: float
    largest_label: str
    largest_label_accuracy: float  # of always guessing it
    mean_confidence: float
    sure_share: float  # of the rows, those with a confidence of SURE or more
    sure_accuracy: float | None
    penalty: float
    labels: list[LabelScore]
    confusions: list[Confusion]


def score(
    labels: Sequence[str], classes: Classes, held_out: Classes, logits: Floats, penalty: float
) -> Scores:
    sizes, wanted, chosen = np.bincount(classes), classes[held_out], logits.argmax(axis=1)
    right = chosen == wanted
    confidence = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)

    def right_among(rows: np.typing.NDArray[np.bool_]) -> float | None:
        return float(right[rows].mean()) if rows.any() else None

    mistakes = Counter(zip(wanted[~right].tolist(), chosen[~right].tolist(), strict=True))
    return Scores(
        rows=len(classes),
        held_out=len(held_out),
        accuracy=float(right.mean()),
        largest_label=labels[int(sizes.argmax())],
        largest_label_accuracy=float((wanted == sizes.argmax()).mean()),
        mean_confidence=float(confidence.mean()),
        sure_share=float((confidence >= SURE).mean()),
        sure_accuracy=right_among(confidence >= SURE),
        penalty=penalty,
        labels=[
            LabelScore(label, int(sizes[n]), right_among(chosen == n), right_among(wanted == n))
            for n, label in enumerate(labels)
        ],
        confusions=[
            Confusion(labels[a], labels[b], rows)
            for (a, b), rows in mistakes.most_common(_CONFUSIONS)
        ],
    )
