"""Qwen2.5-VL, Qwen3-VL and Qwen 3.5: the whole picture, at about its own size and shape."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qiln.info import Input
from qiln.media.pixels import Scaling, in_blocks, patch_rows
from qiln.media.tiles import Piece, Pixels, Rows, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

MARKER = "<|image_pad|>"
IN_TEXT = f"<|vision_start|>{MARKER}<|vision_end|>"


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    least_pixels: int
    most_pixels: int
    patch: int  # pixels on a side
    join: int  # patches on a side of one token
    frames: int  # of a video, in one patch; a still fills them all
    table_side: int | None = None  # of the square of learned positions
    window: int | None = None  # tokens on a side of the squares that some layers attend within
    mrope: bool = True  # if not, the decoder has no layer with RoPE

    @property
    def side(self) -> int:
        """Of one token, in pixels."""
        return self.patch * self.join

    @property
    def patch_width(self) -> int:
        return 3 * self.frames * self.patch**2

    @property
    def most_tokens(self) -> int:
        """Rounding up can take a thin picture past `most_pixels`, but no ordinary one past this."""
        return max(self.most_pixels // self.side**2, 2 * self.least_pixels // self.side**2 + 256)


def arrange(picture: "Image", settings: Settings, most_pixels: int) -> list[Piece]:
    rows, columns = _grid(picture.height, picture.width, settings, most_pixels)
    resized = settings.scaling.resized(picture, columns * settings.side, rows * settings.side)
    return [rows_of(np.asarray(resized), settings)]


def rows_of(pixels: Pixels, settings: Settings) -> Rows:
    rows, columns = (edge // settings.side for edge in pixels.shape[:2])
    count = rows * columns
    tile = Tile(pixels, count * settings.join**2, partial(_inputs, settings))
    positions = np.indices((1, rows, columns)).reshape(3, count).T  # time, row and column
    return Rows(tile, count, positions=positions if settings.mrope else None)


def _grid(height: int, width: int, settings: Settings, budget: int) -> tuple[int, int]:
    """Rows and columns of tokens."""
    side, area = settings.side, height * width

    def shrunk_to(pixels: int) -> list[int]:
        excess = math.sqrt(area / pixels)
        return [max(math.floor(edge / excess / side), 1) for edge in (height, width)]

    most = min(settings.most_pixels, budget)
    least = min(settings.least_pixels, budget)
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > most:
        rows, columns = shrunk_to(most)
    elif rows * columns * side**2 < least:
        lack = math.sqrt(least / area)
        rows, columns = (math.ceil(edge * lack / side) for edge in (height, width))
    # The processor stops here, though rounding up may have passed the limit.
    tokens = max(min(budget // side**2, settings.most_tokens), 1)
    if rows * columns > tokens:
        rows, columns = shrunk_to(tokens * side**2)
    return min(rows, tokens), min(columns, tokens)


def _inputs(settings: Settings, pixels: Pixels) -> dict[Input, NDArray[Any]]:
    patches = patch_rows(settings.scaling.floats(pixels), settings.patch, settings.join)
    patches = patches.reshape(len(patches), 3, 1, -1).repeat(settings.frames, axis=2)
    grid = pixels.shape[0] // settings.patch, pixels.shape[1] // settings.patch
    places = in_blocks(np.indices(grid).transpose(1, 2, 0), settings.join)  # row and column
    inputs: dict[Input, NDArray[Any]] = {
        "rows": patches.reshape(len(patches), -1),
        "rotary_positions": places,
    }
    if settings.table_side is not None:
        inputs |= _bilinear_table_rows(places, settings.table_side)
    if settings.window is not None:
        inputs["segment_ids"] = places // (settings.window * settings.join) @ (grid[1], 1)
    return inputs


def _bilinear_table_rows(places: NDArray[Any], side: int) -> dict[Input, NDArray[Any]]:
    """The table is stretched so that its corners lie on the corner patches."""
    exact = (places * (side - 1) / np.maximum(places.max(0), 1))[:, None]
    corners = np.floor(exact).astype(np.int64) + np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    return {
        "table_rows": np.minimum(corners, side - 1) @ (side, 1),
        "table_weights": (1 - np.abs(exact - corners)).prod(-1).astype(np.float32),
    }
