"""How far one row of scores is from another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


def log_softmax(logits: NDArray[Any]) -> Doubles:
    shifted: Doubles = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def kl(wanted: Doubles, found: Doubles) -> Doubles:
    """Of each row, in nats. Both are log-probabilities."""
    rows: Doubles = (np.exp(wanted) * (wanted - found)).sum(axis=-1)
    return rows
