"""Gemma 4: the whole picture, scaled up or down to a budget of tokens."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.pixels import Scaling, in_blocks, pixel_rows
from qiln.media.tiles import Piece, Pixels, Rows, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = IN_TEXT = "<|image|>"


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    tokens: int  # the most for a picture
    patch: int  # pixels on a side
    pool: int  # patches on a side of one row
    table_strides: tuple[int, int]  # of the position table's rows: by place, and from x to y
    rotary: bool


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    side = settings.patch * settings.pool
    tokens = min(settings.tokens, max(most_pixels // side**2, 1))
    factor = math.sqrt(tokens * side**2 / (picture.width * picture.height))
    columns, rows = (math.floor(factor * length / side) for length in picture.size)
    if not rows or not columns:  # a strip, one token thick
        long = min(max(picture.size) // min(picture.size), tokens)
        columns, rows = (long, 1) if picture.width > picture.height else (1, long)
    pixels = np.asarray(settings.scaling.resized(picture, columns * side, rows * side))
    return ["<|image>", rows_of(pixels, settings), "<image|>"]


def rows_of(pixels: Pixels, settings: Settings) -> Rows:
    patches = pixels.shape[0] * pixels.shape[1] // settings.patch**2
    return Rows(Tile(pixels, patches, partial(_inputs, settings)), patches // settings.pool**2)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    rows, columns = (length // settings.patch for length in pixels.shape[:2])
    x_and_y = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)
    places, (by_place, to_y) = in_blocks(x_and_y, settings.pool), settings.table_strides
    inputs: dict[Input, NDArray[Any]] = {
        "rows": pixel_rows(settings.scaling.floats(pixels), settings.patch, settings.pool),
        "table_rows": places * by_place + (0, to_y),
        "table_weights": np.ones(places.shape, np.float32),
    }
    if settings.rotary:
        inputs["rotary_positions"] = places
    return inputs
