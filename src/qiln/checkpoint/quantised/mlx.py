"""MLX's quantised matrices."""

from math import prod

import ml_dtypes
import numpy as np

from qiln.checkpoint.quantised.unpacking import FLOATS, Rows, Unpacker, bit_fields, scale_part
from qiln.checkpoint.weights import Stored
from qiln.tensor import E2M1, Packing, Part, Tensor, integer_levels, packed


def read_mlx(source: Unpacker) -> list[Tensor]:
    return [_matrix(source, module) for module in source.stems(".scales")]


def _matrix(source: Unpacker, module: str) -> Tensor:
    """Shapes cannot tell 4 bits in groups of 64 from 8 in groups of 32, so the config must."""
    words = source.take(f"{module}.weight", ("uint32",))
    bits, span = source.scheme.by_module.get(module) or source.scheme.by_module[""]
    if len(words.shape) < 2 or 32 * words.shape[-1] % (bits * span):
        source.reject(words.name, f"has the shape {list(words.shape)}")
    shape = (*words.shape[:-1], 32 * words.shape[-1] // bits)
    grid = (*shape[:-1], shape[-1] // span)
    codes = Part("uint8", 1, lambda rows: bit_fields(_rows(words)(rows), bits))
    if source.arrays[f"{module}.scales"].dtype != "uint8":
        ends = (source.take(f"{module}.{kind}", FLOATS, *grid) for kind in ("scales", "biases"))
        scales, biases = (scale_part(each, span, _rows(each)) for each in ends)
        packing = Packing(integer_levels(bits), codes, (scales,), offsets=(biases,))
        return packed(words.name, shape, packing)
    read = _rows(source.take(f"{module}.scales", ("uint8",), *grid))
    if (bits, span) == (4, 16):  # nvfp4
        e4m3 = ml_dtypes.float8_e4m3fn
        scales = Part("float16", span, lambda rows: read(rows).view(e4m3).astype(np.float16))
    elif (bits, span) in ((4, 32), (8, 32)):  # mxfp4 and mxfp8
        scales = Part(
            "float8_e8m0fnu", span, lambda rows: read(rows).view(ml_dtypes.float8_e8m0fnu)
        )
    else:
        source.reject(f"{module}.scales", f"has a byte for {span} codes of {bits} bits")
    e4m3_levels = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    levels = E2M1 if bits == 4 else tuple(e4m3_levels.tolist())
    return packed(words.name, shape, Packing(levels, codes, (scales,)))


def _rows(array: Stored) -> Rows:
    return lambda rows: array.read().reshape(prod(array.shape[:-1]), -1)[rows]
