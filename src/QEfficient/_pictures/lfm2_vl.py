"""LFM2-VL: `pixel_values` is [tiles, patches, values], padded beyond `spatial_shapes`."""

from collections.abc import Iterator, Mapping
from typing import Any

from QEfficient._pictures.arrays import Arrays, from_pixel_rows
from qiln.media.families.lfm2_vl import Settings, rows_of
from qiln.media.tiles import Rows


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    patch, join = config["vision_config"]["patch_size"], config["downsample_factor"]
    return {"encoder_patch_size": patch, "downsample_factor": join, "tile_size": 16 * patch * join}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    tiles = arrays.floats("pixel_values", None, None, 3 * settings.patch**2)
    grids = arrays.integers("spatial_shapes", len(tiles), 2).tolist()
    for patches, (rows, columns) in zip(tiles, grids, strict=True):
        pixels = from_pixel_rows(patches, rows, columns, settings.patch, settings.join)
        yield rows_of(pixels, settings)
