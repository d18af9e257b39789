"""How far a format's predictions are from those of exact weights."""

import math
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from qiln.runner import Floats

ROWS_AT_ONCE = 64  # a whole window in float64 would take gigabytes with a large vocabulary


def builtin_text() -> str:
    """About 1,100 tokens of English that were written for Qiln, so no model has learnt them."""
    return files("qiln.measure").joinpath("prose.txt").read_text(encoding="utf-8")


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


@dataclass
class Fidelity:
    """Running sums over the positions of any number of windows."""

    positions: int = 0
    predictions: int = 0
    divergence: float = 0.0
    agreements: int = 0
    surprise: float = 0.0

    def add(self, tokens: list[int], reference: Floats, logits: Floats) -> None:
        """Row i of either array scores the token that follows tokens[i]."""
        for first in range(0, len(logits), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            wanted, found = _log_softmax(reference[rows]), _log_softmax(logits[rows])
            following = tokens[first + 1 : first + 1 + len(found)]
            self.positions += len(found)
            self.predictions += len(following)
            self.divergence += float((np.exp(wanted) * (wanted - found)).sum())
            self.agreements += int((wanted.argmax(axis=1) == found.argmax(axis=1)).sum())
            self.surprise -= float(found[range(len(following)), following].sum())

    @property
    def kl(self) -> float:
        return self.divergence / self.positions

    @property
    def top1(self) -> float:
        return self.agreements / self.positions

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.surprise / self.predictions, 700))
