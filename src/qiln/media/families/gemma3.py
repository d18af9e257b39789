"""Gemma 3: the whole picture, squashed to one square."""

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

MARKER = IN_TEXT = "<start_of_image>"


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    side: int  # in pixels, as is `patch`
    patch: int
    pool: int  # patches on a side of one row


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    pixels = np.asarray(settings.scaling.resized(picture, settings.side, settings.side))
    return [f"\n\n{MARKER}", rows_of(pixels, settings), "<end_of_image>\n\n"]


def rows_of(pixels: Pixels, settings: Settings) -> Rows:
    tile = Tile(pixels, (settings.side // settings.patch) ** 2, partial(_inputs, settings))
    return Rows(tile, tile.patches // settings.pool**2)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    count = settings.side // settings.patch
    return {
        "rows": patch_rows(settings.scaling.floats(pixels), settings.patch, settings.pool),
        **own_table_rows(count, count, settings.pool),
    }
