"""Mistral 3: `pixel_values` is [pictures, 3, height, width], padded beyond `image_sizes`."""

from collections.abc import Iterator, Mapping
from typing import Any

from QEfficient._pictures.arrays import Arrays, channels_last, require
from qiln.media.families.pixtral import Settings, tile_of
from qiln.media.tiles import Rows, Tile


def processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config["vision_config"]
    return {"size": {"longest_edge": vision["image_size"]}, "patch_size": vision["patch_size"]}


def runs(arrays: Arrays, settings: Settings) -> Iterator[Rows]:
    for tile, rows, columns in tiles(arrays, settings):
        yield from (Rows(tile, columns, first=row * columns) for row in range(rows))


def tiles(arrays: Arrays, settings: Settings) -> Iterator[tuple[Tile, int, int]]:
    pictures, patch = arrays.floats("pixel_values", None, 3, None, None), settings.patch
    sizes = [pictures.shape[2:]] * len(pictures)
    if arrays.has("image_sizes"):
        given = arrays.integers("image_sizes", len(pictures), 2)
        fits = (patch * settings.join <= given) & (given <= pictures.shape[2:])
        require(fits.all(), "image_sizes does not fit pixel_values")
        sizes = given.tolist()
    for picture, (height, width) in zip(pictures, sizes, strict=True):
        used = picture[:, : height // patch * patch, : width // patch * patch]
        yield tile_of(channels_last(used), settings)
