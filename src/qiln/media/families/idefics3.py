"""Idefics 3 and SmolVLM: square tiles, row by row, and then an overview."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.pixels import Scaling, own_table_rows, patch_rows
from qiln.media.tiles import Piece, Pixels, Rows, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = IN_TEXT = "<image>"
_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    longest_edge: int | None  # a picture is first scaled to this, upwards too
    splits: bool
    tile: int  # pixels on a side, as for `patch`
    patch: int
    join: int  # patches on a side of one row


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    side, resized = settings.tile, settings.scaling.resized
    edge = min(settings.longest_edge or max(picture.size), _LONGEST_EDGE)
    while settings.splits and edge > side:
        columns, rows = _grid(*_scaled(picture, edge), side)
        if columns * rows * side**2 <= most_pixels:
            break
        edge = (edge - 1) // side * side
    if settings.longest_edge or edge < max(picture.size):
        picture = resized(picture, *_scaled(picture, edge))
    pieces: list[Piece] = []
    columns, rows = _grid(*picture.size, side) if settings.splits else (1, 1)
    if columns * rows > 1:
        picture = resized(picture, columns * side, rows * side)
        for row in range(rows):
            for column in range(columns):
                box = column * side, row * side, (column + 1) * side, (row + 1) * side
                label = f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
                pieces += [label, rows_of(np.asarray(picture.crop(box)), settings)]
            pieces.append("\n")
        pieces.append("\n")
    overview = rows_of(np.asarray(resized(picture, side, side)), settings)
    return [*pieces, f"{_AROUND}<global-img>", overview, _AROUND]


def _scaled(picture: "Image", edge: int) -> tuple[int, int]:
    """The other side is made even."""
    ratio = picture.width / picture.height
    other = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
    other = max(other + other % 2, 1)
    return (edge, other) if ratio >= 1 else (other, edge)


def _grid(width: int, height: int, side: int) -> tuple[int, int]:
    """Columns and rows of tiles. The longer side is stretched first, and the other follows it."""
    ratio, count = width / height, math.ceil(max(width, height) / side)
    other = int(count * side / ratio) if ratio >= 1 else int(count * side * ratio)
    other = max(math.ceil(other / side), 1)
    return (count, other) if ratio >= 1 else (other, count)


def rows_of(tile: Pixels, settings: Settings) -> Rows:
    patches = (settings.tile // settings.patch) ** 2
    inputs = partial(_inputs, settings)
    return Rows(Tile(tile, patches, inputs), patches // settings.join**2)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    count, join = settings.tile // settings.patch, settings.join
    rows = patch_rows(settings.scaling.floats(pixels), settings.patch, join)
    return {"rows": rows, **own_table_rows(count, count, join)}
