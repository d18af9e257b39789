"""BitNet's ternary weights: four to a byte, or as the floats that training rounds on the fly."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.quantised.unpacking import FLOATS, Rows, Unpacker
from qiln.checkpoint.weights import Stored
from qiln.tensor import Packing, Part, Tensor, integer_levels, packed, slabs

_IN_LAYER = re.compile(r"layers\.\d+\..*_proj\.weight$")


def read_bitnet(source: Unpacker) -> list[Tensor]:
    if source.scheme.ternary == "online":
        names = [name for name in source.arrays if _IN_LAYER.search(name)]
        return [_rounded(source.take(name, FLOATS, None, None)) for name in names]
    return [_stored(source, f"{stem}.weight") for stem in source.stems(".weight_scale")]


def _stored(source: Unpacker, name: str) -> Tensor:
    divides = source.scheme.ternary == "bitlinear"
    weight = source.take(name, ("uint8",) if divides else ("uint8", *FLOATS), None, None)
    stored = source.take(f"{name}_scale", FLOATS, 1)
    height, columns = weight.shape

    def scale() -> np.float32:
        value = np.float32(stored.read()[0])
        with np.errstate(divide="ignore"):  # compiling reports what is not finite
            return 1 / value if divides else value

    def unpacked(rows: slice) -> NDArray[np.uint8]:
        """The four codes of a byte belong to rows that lie a quarter of the matrix apart."""
        quarter, row = np.divmod(np.arange(*rows.indices(4 * height)), height)
        return np.asarray(weight.read()[row] >> (2 * quarter[:, None]).astype(np.uint8) & 3)

    def resaved(rows: slice) -> NDArray[np.uint8]:
        values = weight.read()[rows].astype(np.float32)
        if not np.isin(values, (-1, 0, 1)).all():
            source.reject(name, "is not ternary")
        return np.asarray(values + 1, np.uint8)

    if weight.dtype == "uint8":
        return _ternary(name, (4 * height, columns), unpacked, scale)
    return _ternary(name, weight.shape, resaved, scale)


def _rounded(weight: Stored) -> Tensor:
    """To -1, 0 or 1 times the mean size of the matrix's weights."""

    @cache
    def gain() -> np.float32:
        runs = (weight.read()[rows].astype(np.float32) for rows in slabs(*weight.shape))
        mean = sum(np.abs(run).sum(dtype=np.float64) for run in runs) / np.prod(weight.shape)
        return np.float32(1) / np.float32(np.maximum(mean, 1e-5))

    def codes(rows: slice) -> NDArray[np.uint8]:
        levels = np.rint(weight.read()[rows].astype(np.float32) * gain()).clip(-1, 1)
        return np.asarray(np.nan_to_num(levels) + 1, np.uint8)  # the scale is then NaN

    return _ternary(weight.name, weight.shape, codes, lambda: 1 / gain())


def _ternary(
    name: str, shape: tuple[int, ...], codes: Rows, scale: Callable[[], np.float32]
) -> Tensor:
    def scales(rows: slice) -> NDArray[Any]:
        return np.full((len(range(*rows.indices(shape[0]))), 1), scale(), np.float32)

    parts = Part("uint8", 1, codes), (Part("float32", shape[1], scales),)
    return packed(name, shape, Packing(integer_levels(2, 1), *parts))
