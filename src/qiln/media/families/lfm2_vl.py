"""LFM2-VL: a small picture whole; a large one in square tiles, and then as a thumbnail."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.antialias import resampled_table_rows
from qiln.media.pixels import Scaling, pixel_rows
from qiln.media.tiles import Piece, Pixels, Rows, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = IN_TEXT = "<image>"


@dataclass(frozen=True)
class Tiling:
    side: int  # in pixels
    least: int
    most: int
    tolerance: float  # a picture is tiled if it has over this many times `most_tokens`
    thumbnail: bool


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    patch: int  # pixels on a side
    join: int  # patches on a side of one row
    least_tokens: int  # of a whole picture or a thumbnail
    most_tokens: int
    tiling: Tiling | None
    table_side: int
    taps: int

    @property
    def side(self) -> int:
        """The pixels on a side of one row."""
        return self.patch * self.join

    @property
    def longest_run(self) -> int:
        """The most rows of one input."""
        return max(self.most_tokens, (self.tiling.side // self.side) ** 2 if self.tiling else 0)


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    tiling, resized = settings.tiling, settings.scaling.resized
    pieces: list[Piece] = ["<|image_start|>"]
    if tiling and (grid := _grid(*picture.size, settings, tiling, most_pixels)):
        (columns, rows), side = grid, tiling.side
        stretched = resized(picture, columns * side, rows * side)
        for row, column in product(range(rows), range(columns)):
            box = column * side, row * side, (column + 1) * side, (row + 1) * side
            label = f"<|img_row_{row + 1}_col_{column + 1}|>"
            pieces += [label, rows_of(np.asarray(stretched.crop(box)), settings)]
        if not tiling.thumbnail:
            return [*pieces, "<|image_end|>"]
        pieces.append("<|img_thumbnail|>")
    whole = resized(picture, *_whole_size(*picture.size, settings, most_pixels))
    return [*pieces, rows_of(np.asarray(whole), settings), "<|image_end|>"]


def _grid(
    width: int, height: int, settings: Settings, tiling: Tiling, most_pixels: int
) -> tuple[int, int] | None:
    """Columns and rows of tiles, of the nearest shape. None if the picture stays whole."""
    side, most = settings.side, min(tiling.most, most_pixels // tiling.side**2)
    area = math.prod(max(round(each / side) * side, settings.patch) for each in (width, height))
    if area <= settings.most_tokens * side**2 * tiling.tolerance:
        return None
    best, least_gap = None, math.inf
    for count in range(tiling.least, most + 1):
        for columns in (each for each in range(1, count + 1) if count % each == 0):
            gap = abs(width / height - columns / (count // columns))
            fills = 2 * width * height > count * tiling.side**2
            if gap < least_gap or (gap == least_gap and fills):
                best, least_gap = (columns, count // columns), gap
    return best


def _whole_size(width: int, height: int, settings: Settings, most_pixels: int) -> tuple[int, int]:
    side, sizes = settings.side, (width, height)
    room = min(max(most_pixels // side**2, 1), settings.longest_run)
    least, most = min(settings.least_tokens, room), min(settings.most_tokens, room)
    columns, rows = (max(round(each / side), 1) for each in sizes)
    if columns * rows > most:
        shrink = math.sqrt(width * height / (most * side**2))
        columns, rows = (max(math.floor(each / shrink / side), 1) for each in sizes)
    elif columns * rows < least:
        grow = math.sqrt(least * side**2 / (width * height))
        columns, rows = (math.ceil(each * grow / side) for each in sizes)
    while columns * rows > room:  # rounding up can overshoot, above all for a strip
        columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
    return columns * side, rows * side


def rows_of(pixels: Pixels, settings: Settings) -> Rows:
    patches = pixels.shape[0] * pixels.shape[1] // settings.patch**2
    tile = Tile(pixels, patches, partial(_inputs, settings))
    return Rows(tile, patches // settings.join**2)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    rows, columns = (length // settings.patch for length in pixels.shape[:2])
    return {
        "rows": pixel_rows(settings.scaling.floats(pixels), settings.patch, settings.join),
        **resampled_table_rows(settings.table_side, rows, columns, settings.taps, settings.join),
    }
