"""Gemma 3: `pixel_values` is [pictures, 3, side, side]. With pan and scan, each crop is one."""

from collections.abc import Iterator, Mapping
from typing import Any

from QEfficient._pictures.arrays import Arrays
from qiln.media.families.gemma3 import Settings, rows_of
from qiln.media.tiles import Rows


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"size": config["vision_config"]["image_size"]}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    return (rows_of(square, settings) for square in arrays.squares(settings.side))
