"""The formats of compressed-tensors and modelopt that pack several codes into a word or a byte."""

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.quantised.unpacking import (
    FLOATS,
    Rows,
    Unpacker,
    bit_fields,
    integer_packing,
    scale_part,
)
from qiln.checkpoint.weights import Stored
from qiln.tensor import E2M1, Packing, Part, Tensor, mxfp4, packed


def read_packed(source: Unpacker) -> list[Tensor]:
    return [
        (_fp4 if source.arrays[f"{name}_packed"].dtype == "uint8" else _integers)(source, name)
        for name in source.stems("_packed")
    ]


def read_modelopt(source: Unpacker) -> list[Tensor]:
    weights = []
    for name in source.stems("_scale_2"):
        pairs = source.take(name, ("uint8",), None, None)
        factor = source.take(f"{name}_scale_2", FLOATS)
        if factor.shape not in ((), (1,)):
            source.reject(factor.name, f"has the shape {list(factor.shape)}")
        weights.append(_nvfp4(source, name, pairs, factor, divides=False))
    return weights


def _integers(source: Unpacker, name: str) -> Tensor:
    """Signed values are stored with half their range added, and so are their zeros."""
    outputs, inputs = source.take(f"{name}_shape", ("int64", "int32"), 2).read().tolist()
    words = source.take(f"{name}_packed", ("int32",), outputs, None)
    widths = [bits for bits in source.scheme.bits if -(-inputs * bits // 32) == words.shape[1]]
    if len(widths) != 1:
        source.reject(words.name, f"has the shape {list(words.shape)}")
    (bits,) = widths
    scales = source.take(f"{name}_scale", FLOATS)
    grid = (*scales.shape, 1, 1)[:2]
    if len(scales.shape) > 2 or grid[0] not in (1, outputs):
        source.reject(scales.name, f"has the shape {list(scales.shape)}")
    _, span = source.block(scales.name, (outputs, inputs), (outputs, grid[1]))
    whole = outputs, grid[1]
    packing = integer_packing(
        bits,
        lambda rows: bit_fields(words.read()[rows], bits)[:, :inputs],
        scale_part(
            scales, span, lambda rows: np.broadcast_to(scales.read().reshape(grid), whole)[rows]
        ),
        _zeros(source, f"{name}_zero_point", bits, whole),
        source.column_order(f"{name}_g_idx", inputs, span),
    )
    return packed(name, (outputs, inputs), packing)


def _zeros(source: Unpacker, name: str, bits: int, grid: tuple[int, int]) -> Rows | None:
    if name not in source.arrays:
        return source.reject(name, "is missing") if source.scheme.needs_zeros else None
    outputs, groups = grid
    if source.arrays[name].dtype == "int32":  # packed along the outputs
        words = source.take(name, ("int32",), -(-outputs * bits // 32), groups)
        return lambda rows: bit_fields(words.read().T, bits).T[:outputs][rows]
    signed = source.take(name, ("int8",), *((1,) if source.arrays[name].shape == (1,) else grid))
    middle = np.uint8(2 ** (bits - 1))
    return lambda rows: np.broadcast_to(signed.read(), grid)[rows].astype(np.uint8) + middle


def _fp4(source: Unpacker, name: str) -> Tensor:
    pairs = source.take(f"{name}_packed", ("uint8",), None, None)
    if f"{name}_global_scale" in source.arrays:
        divisor = source.take(f"{name}_global_scale", FLOATS, 1)
        return _nvfp4(source, name, pairs, divisor, divides=True)
    outputs, inputs = pairs.shape[0], 2 * pairs.shape[1]
    scales = source.take(f"{name}_scale", ("uint8",), outputs, -1 if inputs % 32 else inputs // 32)
    return mxfp4(name, (outputs, inputs), pairs.read, scales.read)


def _nvfp4(source: Unpacker, name: str, pairs: Stored, whole: Stored, divides: bool) -> Tensor:
    """`whole` is the one scale of all the matrix."""
    outputs, inputs, span = pairs.shape[0], 2 * pairs.shape[1], 16
    groups = -1 if inputs % span else inputs // span
    scales = source.take(f"{name}_scale", ("float8_e4m3fn",), outputs, groups)

    def overall(rows: slice) -> NDArray[np.float32]:
        value = whole.read().astype(np.float32)
        with np.errstate(all="ignore"):  # compiling reports damaged scales by name
            return np.full((outputs, 1), 1 / value if divides else value, np.float32)[rows]

    parts = (
        Part("float32", inputs, overall),
        Part("float16", span, lambda rows: scales.read()[rows].astype(np.float16)),
    )
    codes = Part("uint8", 1, lambda rows: bit_fields(pairs.read()[rows], 4))
    return packed(name, (outputs, inputs), Packing(E2M1, codes, parts))
