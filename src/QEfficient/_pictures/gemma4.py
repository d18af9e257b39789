"""Gemma 4: `pixel_values` is [pictures, patches, values], placed by `image_position_ids`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from QEfficient._pictures.arrays import Arrays, from_pixel_rows, require
from qiln.media.families.gemma4 import Settings, rows_of
from qiln.media.tiles import Rows

_USUAL_TOKENS = 280


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config["vision_config"]
    pool = vision["pooling_kernel_size"]
    room = vision.get("mm_posemb_size") or vision["position_embedding_size"] // pool
    return {
        "patch_size": vision["patch_size"],
        "pooling_kernel_size": pool,
        "max_soft_tokens": min(_USUAL_TOKENS, room),
    }


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    pictures = arrays.floats("pixel_values", None, None, 3 * settings.patch**2)
    if settings.rotary:  # it has a tower, which begins with this
        pictures = 2 * (pictures - 0.5)
    every_place = arrays.integers("image_position_ids", *pictures.shape[:2], 2)
    for patches, places in zip(pictures, every_place, strict=True):
        columns, rows = (places.max(0) + 1).tolist()
        pixels = from_pixel_rows(patches, rows, columns, settings.patch, settings.pool)
        numbers, count = places @ (1, columns), rows * columns
        in_order = (numbers[:count] == np.arange(count)).all() and (numbers[count:] < 0).all()
        require(in_order, "image_position_ids is not a whole grid, row by row")
        yield rows_of(pixels, settings)
