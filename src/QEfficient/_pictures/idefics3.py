"""Idefics 3 and SmolVLM: `pixel_values` is [batch, tiles, 3, side, side], padded with zeros."""

from collections.abc import Iterator, Mapping
from typing import Any

from QEfficient._pictures.arrays import Arrays, channels_last, require
from qiln.media.families.idefics3 import Settings, rows_of
from qiln.media.tiles import Rows


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    side = config["vision_config"]["image_size"]
    return {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    side = settings.tile
    tiles = arrays.floats("pixel_values", None, None, 3, side, side)
    real = tiles.any((2, 3, 4))
    if arrays.has("pixel_attention_mask"):
        seen = arrays.integers("pixel_attention_mask", *real.shape, side, side)
        require(seen[real].all(), "pixel_attention_mask hides part of a tile")
    return (rows_of(channels_last(tile), settings) for tile in tiles[real])
