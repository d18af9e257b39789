"""What a family makes of a picture: text, and runs of rows that the vision graph will make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input

Pixels = NDArray[np.uint8]  # [height, width, 3]


@dataclass(frozen=True, eq=False)
class Tile:
    """One input of the vision graph: a whole picture, or a part of one."""

    pixels: Pixels  # with the model's settings, they decide the inputs
    patches: int
    # Called only when the graph is about to run: floats take four times the memory of the pixels.
    inputs: Callable[[Pixels], Mapping[Input, NDArray[Any]]]


@dataclass(frozen=True, eq=False)
class Rows:
    """A run of placeholders, which take the tile's rows from `first` on."""

    tile: Tile
    count: int
    first: int = 0
    positions: NDArray[Any] | None = None  # [count, axes] for RoPE, from 0 at the run's start


Piece = str | Rows
