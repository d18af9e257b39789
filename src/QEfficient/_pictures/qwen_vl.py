"""Qwen: `pixel_values` is [patches, values], of every picture in `image_grid_thw` in turn."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from QEfficient._pictures.arrays import Arrays, require
from qiln.media.families.qwen_vl import Settings, rows_of
from qiln.media.tiles import Rows


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"max_pixels": 2**24}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    grids, join, patch = arrays.integers("image_grid_thw", None, 3), settings.join, settings.patch
    sides = grids[:, 1:]
    require((grids[:, 0] == 1).all(), "image_grid_thw has several frames, as for a video")
    require((sides > 0).all() and not (sides % join).any(), "image_grid_thw does not fit the tower")
    counts = sides.prod(1)
    patches = arrays.floats("pixel_values", int(counts.sum()), settings.patch_width)
    for own, (rows, columns) in zip(np.split(patches, counts.cumsum()), sides, strict=False):
        blocks = own.reshape(rows // join, columns // join, join, join, 3, -1, patch, patch)
        still = blocks[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4)  # every frame is the same
        yield rows_of(still.reshape(rows * patch, columns * patch, 3), settings)
