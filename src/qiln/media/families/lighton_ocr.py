"""LightOnOCR: as Pixtral, but with no tokens between the rows or after them."""

from typing import TYPE_CHECKING

from qiln.media.families.pixtral import Settings as Settings
from qiln.media.families.pixtral import whole
from qiln.media.tiles import Piece, Rows

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = IN_TEXT = "<|image_pad|>"


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    tile, rows, columns = whole(picture, settings, most_pixels)
    return [Rows(tile, rows * columns)]
