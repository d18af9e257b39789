"""What a rotated format learns about an input: its columns' gains, and its main directions.

A package must be the same on every machine. So products are Qiln's own, never a BLAS's, and numpy
does only what IEEE 754 rounds exactly: arithmetic element by element, square roots and medians.
"""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.runner import Floats
from qiln.targets.cpu.machine import instruction_set
from qiln.tensor import Tensor, raw_bytes

FLOOR = 0.01  # of the typical energy: a column that was quiet here may be loud in other text
LARGEST_GAIN = 2.0**12
RANK = 64  # the directions along which rounding errors are cancelled
ROUNDS = 2  # of the search for them
DAMPING = 1  # the weight of plain error, beside the mean energy that the directions leave
LONGEST_ROW = 2  # in typical rows
_SLAB_ROWS = 192

Directions = NDArray[np.float16]  # as RotatedPacker takes them


@dataclass(frozen=True)
class Balance:
    gains: Floats  # weight columns are multiplied by them, and inputs divided
    directions: Directions | None = None


class Multiplier:
    """Multiplies by the rows of `x`: a becomes a @ x.T."""

    def __init__(self, x: Floats) -> None:
        self._rows, width = x.shape
        if missing := -len(x) % _native.GROUP:
            x = np.concatenate([x, np.zeros((missing, width), np.float32)])
        self._groups = np.ascontiguousarray(x.reshape(-1, _native.GROUP, width).swapaxes(1, 2))
        self._isa = instruction_set()

    def times(self, a: NDArray[Any]) -> tuple[Floats, Floats]:
        """The product, and the sum of squares of each of a's columns."""
        out = np.empty((len(a), len(self._groups) * _native.GROUP), np.float32)
        squares = np.zeros(a.shape[1], np.float32)
        _native.multiply(self._isa, raw_bytes(a), a.dtype.name, self._groups, out, squares)
        return out[:, : self._rows], squares

    def times_tensor(self, tensor: Tensor, workers: Executor) -> tuple[Floats, Floats]:
        """x @ tensor.T, and the tensor's squares. It is read a slab at a time."""
        read, (outputs, inputs) = tensor.row_reader(), tensor.shape
        slabs = (slice(at, min(at + _SLAB_ROWS, outputs)) for at in range(0, outputs, _SLAB_ROWS))
        out, total = np.empty((self._rows, outputs), np.float32), np.zeros(inputs, np.float32)

        def multiply(rows: slice) -> Floats:
            product, squares = self.times(read(rows))
            out[:, rows] = product.T
            return squares

        for squares in workers.map(multiply, slabs):
            total += squares
        return out, total


def column_squares(x: Floats) -> Floats:
    return Multiplier(x[:0]).times(x)[1]


def typical(values: NDArray[Any]) -> float:
    """The median of those above zero, for a ReLU leaves most columns empty."""
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0


def balancing_gains(input_squares: NDArray[Any], weight_squares: NDArray[Any]) -> Floats:
    """With these, a column's weights and its inputs are equally loud, up to one factor for all."""
    inputs, weights = (s.astype(np.float64) for s in (input_squares, weight_squares))
    if not (np.isfinite(inputs).all() and np.isfinite(weights).all()):
        return np.ones(len(inputs), np.float32)  # packing names the damaged tensor
    ratios = (inputs + FLOOR * typical(inputs)) / np.maximum(weights, 1e-12 * typical(weights))
    gains = np.sqrt(np.sqrt(ratios / typical(ratios)))
    return np.clip(gains, 1 / LARGEST_GAIN, LARGEST_GAIN).astype(np.float32)


def main_directions(x: Floats, gains: Floats) -> Directions | None:
    """A few rows U for which U.T @ U is most of the rotated inputs' second moment."""
    width = -(-x.shape[1] // _native.GROUP) * _native.GROUP
    rank = min(RANK, len(x) // 4, width // 4)
    rotated = np.empty((len(x), width), np.float32)
    _native.rotate(instruction_set(), x, np.reciprocal(gains), rotated)
    lengths = np.sqrt(column_squares(rotated.T))
    if rank == 0 or not np.isfinite(lengths).all():
        return None
    # A first position would otherwise drown the rest.
    rotated /= np.maximum(lengths / np.float32(LONGEST_ROW), np.float32(typical(lengths)))[:, None]
    onto_rows, from_rows = Multiplier(rotated), Multiplier(rotated.T)
    directions = rotated[np.arange(rank) * len(x) // rank]
    for _ in range(ROUNDS):
        mixes = np.ascontiguousarray(onto_rows.times(directions)[0])
        _native.orthonormalize(mixes)
        directions = from_rows.times(mixes)[0]
    whole, caught = (math.fsum(column_squares(rows)) for rows in (rotated, directions))
    left = max(whole - caught, 0.01 * whole, 1e-30) / width
    return np.asarray(directions / np.float32(math.sqrt(DAMPING * left)), np.float16)
