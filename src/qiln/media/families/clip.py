"""CLIP and SigLIP, alone or in LLaVA: one square, which is cut from the middle or squashed."""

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
_MOST_PIXELS = 2**26  # of a picture on its way; a thin strip would otherwise grow to gigabytes


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    padding: tuple[int, int, int] | None  # the picture is first made square, on this colour
    size: int | tuple[int, int]  # it is resized: its shorter side to this, or both sides to these
    side: int  # of the square that is then cut from its middle
    patch: int
    class_token: bool  # a patch of zeros goes first
    first_row: int = 0  # of those that a decoder gets


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    if settings.padding is not None:
        picture = _padded(picture, settings.padding)
    return [rows_of(np.asarray(_square(picture, settings)), settings)]


def rows_of(square: Pixels, settings: Settings) -> Rows:
    patches = (settings.side // settings.patch) ** 2 + settings.class_token
    tile = Tile(square, patches, partial(_inputs, settings))
    return Rows(tile, patches - settings.first_row, settings.first_row)


def _padded(picture: "Image", colour: tuple[int, int, int]) -> "Image":
    from PIL import Image

    if max(picture.size) ** 2 > _MOST_PIXELS:
        picture = picture.reduce(max(picture.size) // int(_MOST_PIXELS**0.5) + 1)
    side = max(picture.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    return square


def _square(picture: "Image", settings: Settings) -> "Image":
    size, side, shorter = settings.size, settings.side, min(picture.size)
    if isinstance(size, int):
        size = int(size * picture.width / shorter), int(size * picture.height / shorter)
    left, top = (size[0] - side) // 2, (size[1] - side) // 2
    if size[0] * size[1] <= _MOST_PIXELS:
        return settings.scaling.resized(picture, *size).crop((left, top, left + side, top + side))
    x, y = picture.width / size[0], picture.height / size[1]
    box = left * x, top * y, (left + side) * x, (top + side) * y
    return picture.resize((side, side), settings.scaling.resample, box)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    used = settings.side // settings.patch * settings.patch  # a convolution leaves out the rest
    rows = patch_rows(settings.scaling.floats(pixels[:used, :used]), settings.patch)
    rows = np.pad(rows, ((int(settings.class_token), 0), (0, 0)))
    return {"rows": rows, **own_table_rows(1, len(rows))}
