"""LLaVA: `pixel_values` is [pictures, 3, side, side]."""

from collections.abc import Iterator, Mapping
from typing import Any

from QEfficient._pictures import pixtral
from QEfficient._pictures.arrays import Arrays
from qiln.media.families.clip import Settings, rows_of
from qiln.media.tiles import Rows


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config["vision_config"]
    if vision["model_type"] == "pixtral":
        return pixtral.processor_settings(config)
    side = vision["image_size"]
    return {"size": side, "crop_size": side}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    return (rows_of(square, settings) for square in arrays.squares(settings.side))
