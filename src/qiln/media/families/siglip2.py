"""SigLIP 2's NaFlex: a picture keeps its shape, in as many patches as the model allows."""

import math
from dataclasses import dataclass
from functools import partial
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
LARGEST_SCALE = 100.0
_PRECISION = 1e-5  # of the scale


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    patch: int  # pixels on a side
    most_patches: int
    table_side: int
    taps: int


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    def grid(scale: float) -> list[int]:
        return [max(math.ceil(side * scale / settings.patch), 1) for side in picture.size]

    fits, too_large = _PRECISION / 10, LARGEST_SCALE
    while too_large - fits >= _PRECISION:
        scale = (fits + too_large) / 2
        if math.prod(grid(scale)) <= settings.most_patches:
            fits = scale
        else:
            too_large = scale
    columns, rows = grid(fits)
    if rows * columns > settings.most_patches:  # a strip too long for even the least scale
        rows, columns = (min(count, settings.most_patches) for count in (rows, columns))
    resized = settings.scaling.resized(picture, columns * settings.patch, rows * settings.patch)
    tile = Tile(np.asarray(resized), rows * columns, partial(_inputs, settings))
    return [Rows(tile, tile.patches)]


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    rows, columns = (side // settings.patch for side in pixels.shape[:2])
    return {
        "rows": pixel_rows(settings.scaling.floats(pixels), settings.patch),
        **resampled_table_rows(settings.table_side, rows, columns, settings.taps),
    }
