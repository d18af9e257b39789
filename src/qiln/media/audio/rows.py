"""Lays a signal out as an encoder of sound takes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input

Inputs = dict[Input, NDArray[Any]]


def in_rows(signal: NDArray[np.float32], steps: int, count: int | None = None) -> Inputs:
    """From [time, bins], with so many `steps` in each row. There are just enough, or `count`."""
    count = count or -(-len(signal) // steps)
    rows = np.zeros((count * steps, signal.shape[1]), np.float32)
    rows[: len(signal)] = signal
    padding = (np.arange(1, count + 1) * steps - len(signal)).clip(0, steps)
    return {"rows": rows.reshape(count, -1), "row_padding": padding}
