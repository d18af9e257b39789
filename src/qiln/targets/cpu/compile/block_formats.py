"""Lays a packed weight out in a native block format that holds its values as they are.

native/formats.h and native/kernels/blocks/checkpoint_formats.h describe the layouts.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln._native import GROUP
from qiln.tensor import E2M1, Packing, Part

Bytes = NDArray[np.uint8]
_BLOCK, _QUAD = 32, 4
# For each format: the bits of a code, what is added to a level to make one, and a run's blocks.
_LAYOUTS = {
    "q4_0": (4, 8, 1),
    "q5_0": (5, 16, 1),
    "q4_1": (4, 0, 1),
    "q5_1": (5, 0, 1),
    "q4_k": (4, 0, 8),
    "q5_k": (5, 0, 8),
    "q6_k": (6, 32, 8),
    "zero32": (4, 0, 1),
    "zero128": (4, 0, 4),
    "mxfp4": (4, 0, 1),
    "q8_0": (8, 128, 1),
    "int8": (8, 0, 1),
}


def choose_format(packing: Packing, columns: int, terms: int = 1) -> str | None:
    """The smallest format that holds these values, given that scales become float16."""
    levels, zeros, scales, offsets = packing.levels, packing.zeros, packing.scales, packing.offsets

    def covers(parts: Sequence[Part], span: int) -> bool:
        return all(part.span % span == 0 or part.span >= columns for part in parts)

    def two_levels(parts: Sequence[Part], dtype: str, span: int) -> bool:
        types = [part.dtype for part in parts]
        return types == ["float16", dtype] and covers(parts[:1], 256) and covers(parts, span)

    def within(low: int, high: int) -> bool:
        return all(low <= level <= high and level % 1 == 0 for level in levels)

    if not zeros and not offsets and within(-32, 31) and two_levels(scales, "int8", 16):
        return "q6_k"
    factors = [*scales, *offsets, *([zeros] if zeros else [])]
    if not covers(factors, _BLOCK):
        return None
    if offsets:
        if zeros or not within(0, 31):
            return None
        family = "q4" if within(0, 15) else "q5"
        if two_levels(scales, "uint8", _BLOCK) and two_levels(offsets, "uint8", _BLOCK):
            return f"{family}_k"
        return f"{family}_1" if len(scales) == len(offsets) == 1 else None
    if zeros:
        return None if not within(0, 15) else "zero128" if covers(factors, 128) else "zero32"
    if levels == E2M1 and [part.dtype for part in scales] == ["float8_e8m0fnu"]:
        return "mxfp4"
    if within(-8, 7):
        return "zero128" if covers(scales, 128) else "q4_0"
    eight_bits = "q8_0" if terms == 1 else "int8"  # only int8 takes 16-bit activations
    return "q5_0" if within(-16, 15) else eight_bits if within(-128, 127) else None


def lay_out(packing: Packing, format: str, rows: slice) -> Bytes | None:
    """Whole groups of these rows. None if a scale is not finite, or is too large."""
    bits, zero, run = _LAYOUTS[format]
    codes = packing.codes.read(rows)
    count, columns = codes.shape
    blocks = -(-columns // _BLOCK)

    def every(span: int, *parts: Part, dtype: Any = np.float16) -> NDArray[Any]:
        """The parts' product, for each `span` columns."""
        starts = np.arange(0, -(-blocks * _BLOCK // span) * span, span).clip(max=columns - 1)
        factors = (part.read(rows)[:, starts // part.span].astype(np.float32) for part in parts)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(prod(factors)).astype(dtype)

    span, scales, offsets = run * _BLOCK, packing.scales, packing.offsets
    heads: list[NDArray[Any]] = []
    if format == "mxfp4":
        # A step of 2**-128 becomes zero; beyond 2**20 the weights are nonsense.
        exponents = scales[0].read(rows).view(np.uint8)
        if exponents.max() > 127 + 20:
            return None
        tails = [exponents[:, np.arange(blocks) * _BLOCK // scales[0].span].clip(min=1)]
    elif format == "q6_k":
        halves = every(_BLOCK // 2, scales[1], dtype=np.int8)
        heads, tails = [every(span, scales[0])], [halves[:, 0::2], halves[:, 1::2]]
    elif format.endswith("_k"):
        heads = [every(span, parts[0]) for parts in (scales, offsets)]
        tails = [every(_BLOCK, parts[1], dtype=np.uint8) for parts in (scales, offsets)]
    else:
        tails = [every(span, *parts) for parts in (scales, offsets) if parts]
        if format.startswith("zero") and packing.zeros:
            tails.append(every(span, packing.zeros, dtype=np.uint8))
        elif format.startswith("zero"):
            zero = 8
            tails.append(np.full(tails[0].shape, zero, np.uint8))
        if run > 1:
            heads, tails = tails, []
    if not all(np.isfinite(values).all() for values in (*heads, *tails)):
        return None

    if format != "mxfp4":
        codes = _recoded(codes, np.array(packing.levels, np.int64) + zero)
    codes = np.pad(codes, ((0, -count % GROUP), (0, -columns % _BLOCK)))
    tiles = np.concatenate([_planes(codes, bits), *map(_by_group, tails)], axis=2)
    if not heads:
        return tiles.reshape(-1)
    head = np.concatenate([_by_group(values) for values in heads], axis=2)
    runs = [
        piece.reshape(len(tiles), -1)
        for index in range(head.shape[1])
        for piece in (head[:, index], tiles[:, index * run : (index + 1) * run])
    ]
    return np.concatenate(runs, axis=1).reshape(-1)


def _recoded(codes: Bytes, table: NDArray[np.int64]) -> Bytes:
    wrapped = table.astype(np.uint8)
    if (np.diff(table) == 1).all():  # an addition is much faster than a look-up
        return np.asarray(codes + wrapped[0], np.uint8)
    return wrapped[codes]


def _by_group(values: NDArray[Any]) -> Bytes:
    """From [rows, entries] to [groups, entries, the bytes of a group's values]."""
    padded = np.pad(values, ((0, -len(values) % GROUP), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, GROUP, values.shape[1]).swapaxes(1, 2)).view(
        np.uint8
    )


def _planes(codes: Bytes, bits: int) -> Bytes:
    """[groups, blocks, the bytes of a tile's planes]."""
    groups, blocks = len(codes) // GROUP, codes.shape[1] // _BLOCK
    # A quad's four codes move, and are shifted, as one word.
    words = np.ascontiguousarray(codes).view(np.uint32)
    quads = words.reshape(groups, GROUP, blocks, _BLOCK // _QUAD).transpose(3, 0, 2, 1).copy()
    spare = 8 - bits
    for bit in range(bits * spare):
        quad, plane = bits + bit // bits, bit // spare
        quads[plane] |= (quads[quad] >> bit % bits & 0x01010101) << bits + bit % spare
    planes = np.ascontiguousarray(quads[:bits].transpose(1, 2, 0, 3))
    return planes.reshape(groups, blocks, -1).view(np.uint8)
