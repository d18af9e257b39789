"""LightOnOCR: the arrays of Mistral 3, with each picture's placeholders in one run."""

from collections.abc import Iterator

from QEfficient._pictures.arrays import Arrays
from QEfficient._pictures.pixtral import processor_settings as processor_settings
from QEfficient._pictures.pixtral import tiles
from qiln.media.families.pixtral import Settings
from qiln.media.tiles import Rows


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    return (Rows(tile, rows * columns) for tile, rows, columns in tiles(arrays, settings))
