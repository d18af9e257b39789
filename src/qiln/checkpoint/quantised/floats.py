"""Weights of one byte each, FP8 or INT8, and the MXFP4 experts of gpt-oss."""

from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.quantised.unpacking import (
    FLOATS,
    Rows,
    Unpacker,
    integer_packing,
    scale_part,
)
from qiln.checkpoint.weights import Stored
from qiln.tensor import Packing, Part, Tensor, mxfp4, packed, transposed

_FP8 = ("float8_e4m3fn", "float8_e5m2")
_EXPONENTS = ("uint8", "float8_e8m0fnu")


def read_bytes(source: Unpacker) -> list[Tensor]:
    types = (*_FP8, "int8") if source.scheme.method == "compressed-tensors" else _FP8
    names = [
        name
        for name, array in source.arrays.items()
        if array.dtype in types and len(array.shape) in (2, 3) and not name.endswith("_zero_point")
    ]
    return [_scaled_bytes(source, source.take(name, types)) for name in names]


def _scaled_bytes(source: Unpacker, weight: Stored) -> Tensor:
    name, columns = weight.name, weight.shape[-1]
    # In spite of its name, `scale_inv` multiplies the weights too.
    ending = "_scale_inv" if f"{name}_scale_inv" in source.arrays else "_scale"
    scales = source.take(name + ending, (*FLOATS, *_EXPONENTS))
    span, read = _by_row(source, weight, scales)
    part = scale_part(scales, span, read)
    if scales.dtype in _EXPONENTS:
        part = Part("float8_e8m0fnu", span, lambda rows: read(rows).view(ml_dtypes.float8_e8m0fnu))

    def codes(rows: slice) -> NDArray[np.uint8]:
        return weight.read().view(np.uint8).reshape(-1, columns)[rows]

    zero_rows = None
    if f"{name}_zero_point" in source.arrays or source.scheme.needs_zeros:
        zeros = source.take(f"{name}_zero_point", (weight.dtype,), *scales.shape)
        _, zero_rows = _by_row(source, weight, zeros)
        if prod(zeros.shape) != prod(scales.shape) or (
            weight.dtype in _FP8 and zeros.read().view(np.uint8).any()
        ):
            source.reject(zeros.name, "is not zero")
    if weight.dtype in _FP8:
        levels = np.arange(256, dtype=np.uint8).view(weight.dtype).astype(np.float32)
        packing = Packing(tuple(levels.tolist()), Part("uint8", 1, codes), (part,))
    else:
        packing = integer_packing(8, _unsigned(codes), part, zero_rows and _unsigned(zero_rows))
    return packed(name, weight.shape, packing)


def _unsigned(signed: Rows) -> Rows:
    return lambda rows: signed(rows).astype(np.uint8) ^ np.uint8(128)


def _by_row(source: Unpacker, weight: Stored, scales: Stored) -> tuple[int, Rows]:
    """A scale covers a matrix, a row, a group or a block. Returns its columns, and a reader."""
    matrices, (height, width) = prod(weight.shape[:-2]), weight.shape[-2:]
    own = scales.shape[len(weight.shape) - 2 :]
    grid = (*own, 1, 1)[:2]
    if len(own) > 2 or prod(scales.shape) != matrices * prod(grid):
        source.reject(scales.name, f"has the shape {list(scales.shape)}")
    step, span = source.block(scales.name, (height, width), grid)

    def read(rows: slice) -> NDArray[Any]:
        matrix, row = np.divmod(np.arange(*rows.indices(matrices * height)), height)
        values: NDArray[Any] = scales.read().reshape(matrices, *grid)[matrix, row // step]
        return values

    return span, read


def read_mxfp4(source: Unpacker) -> list[Tensor]:
    """On disk a stack is [experts, outputs, inputs]; the float checkpoint has it transposed."""
    weights = []
    for name in source.stems("_blocks"):
        blocks = source.take(f"{name}_blocks", ("uint8",), None, None, None, 16)
        exponents = source.take(f"{name}_scales", ("uint8",), *blocks.shape[:3])
        shape = (*blocks.shape[:2], 32 * blocks.shape[2])
        weights.append(transposed(mxfp4(name, shape, blocks.read, exponents.read)))
    return weights
