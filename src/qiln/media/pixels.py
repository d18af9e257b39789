"""Resizing, scaling and cutting into patches, as the Pillow classes of transformers do them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.tiles import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Scaling:
    factor: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    resample: int  # Pillow's number for the filter

    def resized(self, picture: "Image", width: int, height: int) -> "Image":
        return picture.resize((width, height), self.resample)

    def floats(self, pixels: Pixels) -> NDArray[np.float32]:
        height, width, _ = pixels.shape
        # By whole rows, since NumPy is slow along an axis of three.
        rows = (np.arange(256) * self.factor).astype(np.float32).take(pixels.reshape(height, -1))
        rows -= np.tile(np.array(self.mean, np.float32), width)
        rows /= np.tile(np.array(self.std, np.float32), width)
        return rows.reshape(pixels.shape)


def in_blocks(grid: NDArray[Any], side: int) -> NDArray[Any]:
    """From [rows, columns, ...] to [patches, ...], with each block of side by side together."""
    rows, columns, *rest = grid.shape
    blocks = grid.reshape(rows // side, side, columns // side, side, *rest).swapaxes(1, 2)
    return blocks.reshape(rows * columns, *rest)


def patch_rows(values: NDArray[np.float32], side: int, block: int = 1) -> NDArray[np.float32]:
    """Each patch's values by colour, row and column, as a convolution's weights lie."""
    height, width, colours = values.shape
    grid = values.reshape(height // side, side, width // side, side, colours)
    return in_blocks(grid.transpose(0, 2, 4, 1, 3), block).reshape(-1, colours * side * side)


def pixel_rows(values: NDArray[np.float32], side: int, block: int = 1) -> NDArray[np.float32]:
    """Each patch's values by row, column and colour."""
    height, width, colours = values.shape
    grid = values.reshape(height // side, side, width // side, side * colours)
    return in_blocks(grid.swapaxes(1, 2), block).reshape(-1, side * side * colours)


def own_table_rows(rows: int, columns: int, block: int = 1) -> dict[Input, NDArray[Any]]:
    """For a position table that has a row for each patch of this very grid."""
    numbers = in_blocks(np.arange(rows * columns).reshape(rows, columns, 1), block)
    return {"table_rows": numbers, "table_weights": np.ones(numbers.shape, np.float32)}
