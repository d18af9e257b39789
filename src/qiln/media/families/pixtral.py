"""Pixtral and Mistral 3: the picture whole, only ever shrunk, with a token after each row."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.pixels import Scaling, in_blocks, patch_rows
from qiln.media.tiles import Piece, Pixels, Rows, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = IN_TEXT = "[IMG]"
ROW_END, END = "[IMG_BREAK]", "[IMG_END]"


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    largest: tuple[int, int]  # width and height
    unit: int  # sides are rounded up to a multiple of so many pixels
    patch: int  # pixels on a side
    join: int  # patches on a side of one row


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    tile, rows, columns = whole(picture, settings, most_pixels)
    pieces: list[Piece] = []
    for row in range(rows):
        pieces += [Rows(tile, columns, first=row * columns), ROW_END]
    return [*pieces[:-1], END]


def whole(picture: "Image", settings: Settings, most_pixels: int) -> tuple[Tile, int, int]:
    """The picture as one tile, and how many rows and columns of tokens it gives."""
    unit, block = settings.unit, settings.patch * settings.join
    budget = max(most_pixels // block**2, 1) * block**2
    bounds = settings.largest
    while True:
        ratio = max(picture.width / bounds[0], picture.height / bounds[1], 1)
        sides = (math.floor(side / ratio) for side in picture.size)
        width, height = (max(math.ceil(side / unit) * unit, block) for side in sides)
        if width * height <= budget:
            break
        bounds = (max(width, height) - unit,) * 2
    return tile_of(np.asarray(settings.scaling.resized(picture, width, height)), settings)


def tile_of(pixels: Pixels, settings: Settings) -> tuple[Tile, int, int]:
    (height, width), block = pixels.shape[:2], settings.patch * settings.join
    tile = Tile(pixels, width * height // settings.patch**2, partial(_inputs, settings))
    return tile, height // block, width // block


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    """Patches at the edges that fill no block go last: they are seen, but give no row."""
    rows, columns = (side // settings.patch for side in pixels.shape[:2])
    numbers, join = np.arange(rows * columns).reshape(rows, columns), settings.join
    joined = in_blocks(numbers[: rows // join * join, : columns // join * join], join)
    order = np.concatenate([joined, np.setdiff1d(numbers, joined)])
    return {
        "rows": patch_rows(settings.scaling.floats(pixels), settings.patch)[order],
        "rotary_positions": np.stack(np.divmod(order, columns), axis=1),
    }
