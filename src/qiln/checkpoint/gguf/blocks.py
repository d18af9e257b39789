"""ggml's block types as packed tensors, with the file's own codes and scales."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from qiln.checkpoint.weights import mapped_view
from qiln.errors import UnsupportedError
from qiln.tensor import E2M1, FloatType, Packing, Part, PartType, Tensor, integer_levels, packed

Blocks = NDArray[np.uint8]  # [blocks, the bytes of one]
Field = tuple[PartType, int, Callable[[Blocks], NDArray[Any]]]  # its type, span and values

_FLOATS: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class _Layout:
    levels: tuple[float, ...]
    codes: Callable[[Blocks], NDArray[Any]]
    scales: tuple[Field, ...]
    offsets: tuple[Field, ...] = ()


def block_tensor(
    name: str, shape: tuple[int, ...], kind: GGMLQuantizationType, mapping: mmap.mmap, offset: int
) -> Tensor:
    if dtype := _FLOATS.get(kind.name):
        return Tensor(name, shape, dtype, partial(mapped_view, mapping, offset, shape, dtype))
    if kind.name not in _LAYOUTS:
        raise UnsupportedError(
            f"{name[:100]} has the type {kind.name}, which Qiln does not read; "
            "use a file of another type, such as Q4_K_M or Q8_0"
        )
    span, size = GGML_QUANT_SIZES[kind]
    per_row, layout = shape[-1] // span, _LAYOUTS[kind.name]

    def read(values: Callable[[Blocks], NDArray[Any]], rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(prod(shape[:-1]))
        at, count = offset + start * per_row * size, (stop - start) * per_row
        blocks = mapped_view(mapping, at, (count, size), "uint8")
        return values(blocks).reshape(stop - start, -1)

    def parts(*fields: Field) -> tuple[Part, ...]:
        return tuple(Part(dtype, span, partial(read, values)) for dtype, span, values in fields)

    (codes,) = parts(("uint8", 1, layout.codes))
    packing = Packing(layout.levels, codes, parts(*layout.scales), offsets=parts(*layout.offsets))
    return packed(name, shape, packing)


def _bits(blocks: Blocks, start: int, stop: int, width: int, run: int) -> Blocks:
    """Unpacks some bytes of each block. Each `run` of them gives all its lowest fields first."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields = blocks[:, start:stop].reshape(len(blocks), -1, 1, run) >> shifts
    return (fields & np.uint8(2**width - 1)).reshape(len(blocks), -1)


def _half(at: int, span: int, sign: int = 1) -> Field:
    return "float16", span, lambda b: b[:, at : at + 2].copy().view(np.float16) * np.float16(sign)


def _six_bit(which: int) -> Field:
    """The eight scales (0) or minimums (1) of a Q4_K or Q5_K block."""
    return "uint8", 32, lambda b: quants.Q4_K.get_scale_min(b[:, 4:16])[which]


def _centred(span: int, values: Callable[[Blocks], NDArray[Any]]) -> Field:
    return "int8", span, lambda b: values(b).astype(np.int8) - np.int8(32)


def _looked_up(
    name: str,
    levels: tuple[int, ...],
    scale: Field,
    factor: Field | None,
    unit: Callable[[Blocks], Blocks],
) -> _Layout:
    """A type whose codes name several weights at once. The library expands its blocks with the
    scale set to one by `unit`, which leaves each weight's level times its `factor`."""
    count = 1 << (len(levels) - 1).bit_length()
    by_level = np.zeros(256, np.uint8)
    by_level[list(levels)] = range(len(levels))

    def codes(blocks: Blocks) -> Blocks:
        values = quants.dequantize(unit(blocks.copy()), GGMLQuantizationType[name])
        if factor:
            values = values.reshape(len(blocks), -1, factor[1]) / factor[2](blocks)[..., None]
        return by_level[values.astype(np.int8)]

    padded = (*map(float, levels), *[0.0] * (count - len(levels)))
    return _Layout(padded, codes, (scale, factor) if factor else (scale,))


def _gridded(name: str, levels: tuple[int, ...], factor: Field | None, at: int = 0) -> _Layout:
    """With its scale as a float16 that begins `at` that byte."""

    def unit(blocks: Blocks) -> Blocks:
        blocks[:, at : at + 2] = np.ones(1, np.float16).view(np.uint8)
        return blocks

    return _looked_up(name, levels, _half(at, 256), factor, unit)


def _odd(span: int, divisor: int, values: Callable[[Blocks], NDArray[Any]]) -> Field:
    """The factor (2 * value + 1) / divisor."""
    dtype: PartType = "int8" if divisor == 1 else "float16"
    return dtype, span, lambda b: ((2 * values(b) + 1) / divisor).astype(dtype)


def _signed(*sizes: int) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


def _iq1_m() -> _Layout:
    """Its last four 16-bit words each hold four factors, and then four bits of the scale."""

    def words(blocks: Blocks) -> NDArray[np.uint16]:
        return blocks[:, 48:].copy().view(np.uint16)

    def scale(blocks: Blocks) -> NDArray[np.float16]:
        pieces = words(blocks) >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
        return np.asarray(pieces.sum(axis=1, dtype=np.uint16, keepdims=True)).view(np.float16)

    def factors(blocks: Blocks) -> NDArray[Any]:
        return (words(blocks)[..., None] >> np.arange(0, 12, 3) & 7).reshape(len(blocks), -1)

    def unit(blocks: Blocks) -> Blocks:
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | np.array([0, 0, 0xC0, 0x30], np.uint8)
        return blocks

    return _looked_up("IQ1_M", _IQ1_LEVELS, ("float16", 256, scale), _odd(16, 8, factors), unit)


_IQ1_LEVELS = _signed(1, 7, 9)  # in eighths
_IQ2_LEVELS = _signed(*quants.IQ2_XXS.grid_map)
_IQ4_LEVELS = tuple(map(float, quants.IQ4_NL.kvalues))
_LAYOUTS = {
    "Q1_0": _Layout((-1.0, 1.0), lambda b: _bits(b, 2, 18, 1, 1), (_half(0, 128),)),
    "Q4_0": _Layout(integer_levels(4, 8), lambda b: _bits(b, 2, 18, 4, 16), (_half(0, 32),)),
    "Q4_1": _Layout(
        integer_levels(4), lambda b: _bits(b, 4, 20, 4, 16), (_half(0, 32),), (_half(2, 32),)
    ),
    "Q5_0": _Layout(
        integer_levels(5, 16),
        lambda b: _bits(b, 6, 22, 4, 16) | _bits(b, 2, 6, 1, 1) << 4,
        (_half(0, 32),),
    ),
    "Q5_1": _Layout(
        integer_levels(5),
        lambda b: _bits(b, 8, 24, 4, 16) | _bits(b, 4, 8, 1, 1) << 4,
        (_half(0, 32),),
        (_half(2, 32),),
    ),
    "Q8_0": _Layout(integer_levels(8, 128), lambda b: b[:, 2:] ^ np.uint8(128), (_half(0, 32),)),
    "Q2_K": _Layout(
        integer_levels(2),
        lambda b: _bits(b, 16, 80, 2, 32),
        (_half(80, 256), ("uint8", 16, lambda b: b[:, :16] & 15)),
        (_half(82, 256, sign=-1), ("uint8", 16, lambda b: b[:, :16] >> 4)),
    ),
    "Q3_K": _Layout(
        integer_levels(3, 4),
        lambda b: _bits(b, 32, 96, 2, 32) | _bits(b, 0, 32, 1, 32) << 2,
        (
            _half(108, 256),
            _centred(16, lambda b: _bits(b, 96, 104, 4, 8) | _bits(b, 104, 108, 2, 4) << 4),
        ),
    ),
    "Q4_K": _Layout(
        integer_levels(4),
        lambda b: _bits(b, 16, 144, 4, 32),
        (_half(0, 256), _six_bit(0)),
        (_half(2, 256, sign=-1), _six_bit(1)),
    ),
    "Q5_K": _Layout(
        integer_levels(5),
        lambda b: _bits(b, 48, 176, 4, 32) | _bits(b, 16, 48, 1, 32) << 4,
        (_half(0, 256), _six_bit(0)),
        (_half(2, 256, sign=-1), _six_bit(1)),
    ),
    "Q6_K": _Layout(
        integer_levels(6, 32),
        lambda b: _bits(b, 0, 128, 4, 64) | _bits(b, 128, 192, 2, 32) << 4,
        (_half(208, 256), ("int8", 16, lambda b: b[:, 192:208].astype(np.int8))),
    ),
    "IQ4_NL": _Layout(_IQ4_LEVELS, lambda b: _bits(b, 2, 18, 4, 16), (_half(0, 32),)),
    "IQ4_XS": _Layout(
        _IQ4_LEVELS,
        lambda b: _bits(b, 8, 136, 4, 16),
        (_half(0, 256), _centred(32, lambda b: _bits(b, 4, 8, 4, 1) | _bits(b, 2, 4, 2, 1) << 4)),
    ),
    "IQ1_S": _gridded("IQ1_S", _IQ1_LEVELS, _odd(32, 8, lambda b: b[:, 35::2] >> 4 & 7)),
    "IQ1_M": _iq1_m(),
    "IQ2_XXS": _gridded("IQ2_XXS", _IQ2_LEVELS, _odd(32, 8, lambda b: b[:, 9::8] >> 4)),
    "IQ2_XS": _gridded("IQ2_XS", _IQ2_LEVELS, _odd(16, 8, lambda b: _bits(b, 66, 74, 4, 1))),
    "IQ2_S": _gridded("IQ2_S", _IQ2_LEVELS, _odd(16, 8, lambda b: _bits(b, 74, 82, 4, 1))),
    "IQ3_XXS": _gridded(
        "IQ3_XXS", _signed(*quants.IQ3_XXS.grid_map), _odd(32, 4, lambda b: b[:, 69::4] >> 4)
    ),
    "IQ3_S": _gridded(
        "IQ3_S", _signed(*quants.IQ3_S.grid_map), _odd(32, 1, lambda b: _bits(b, 106, 110, 4, 1))
    ),
    "TQ1_0": _gridded("TQ1_0", (-1, 0, 1, 2), None, at=52),
    "TQ2_0": _Layout(integer_levels(2, 1), lambda b: _bits(b, 0, 64, 2, 32), (_half(64, 256),)),
    "NVFP4": _Layout(
        E2M1,
        lambda b: _bits(b, 4, 36, 4, 8),
        # The library halves the scales, as its levels are doubled.
        (("float16", 16, lambda b: (2 * quants.NVFP4.ue4m3_to_fp32(b[:, :4])).astype(np.float16)),),
    ),
    "MXFP4": _Layout(
        E2M1,
        lambda b: _bits(b, 1, 17, 4, 16),
        (("float8_e8m0fnu", 32, lambda b: b[:, :1].copy().view(ml_dtypes.float8_e8m0fnu)),),
    ),
}
