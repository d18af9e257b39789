"""SigLIP 2's square table of positions, resampled to a grid of patches by a triangle filter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.pixels import in_blocks


def taps_needed(side: int, least_patches: int) -> int:
    """The most rows of the table that one patch mixes, in any grid of so many patches or more."""
    reach = [int(np.count_nonzero(_shares(side, n), axis=1).max()) for n in range(1, side + 2)]
    from_here_on = np.maximum.accumulate(reach[::-1])[::-1]  # past `side`, it is always two
    columns = (-(-least_patches // rows) for rows in range(1, side + 2))
    pairs = zip(reach, columns, strict=True)
    return int(max(own * from_here_on[min(count, side + 1) - 1] for own, count in pairs))


def resampled_table_rows(
    side: int, rows: int, columns: int, taps: int, block: int = 1
) -> dict[Input, NDArray[Any]]:
    """A grid that is too small for `taps` gets the heaviest rows."""
    weights = np.einsum("ra,cb->rcab", _shares(side, rows), _shares(side, columns))
    weights = in_blocks(weights.reshape(rows, columns, side * side), block)
    numbers = np.argsort(-weights, axis=1, kind="stable")[:, :taps]
    kept = np.take_along_axis(weights, numbers, axis=1)
    kept = kept / kept.sum(axis=1, keepdims=True)
    return {"table_rows": numbers, "table_weights": kept.astype(np.float32)}


def _shares(side: int, count: int) -> NDArray[np.int64]:
    """[count, side], in proportion. The filter widens as the axis shrinks."""
    distances = (2 * np.arange(count)[:, None] + 1) * side - (2 * np.arange(side) + 1) * count
    return np.asarray(np.maximum(2 * max(side, count) - np.abs(distances), 0), np.int64)
