"""Lays a packed weight out in a native block format that holds its values as they are.

native/formats.h and the decoders in native/kernels/blocks/ describe the layouts.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln._native import GROUP
from qiln.targets.cpu.compile.codebooks import Codebook
from qiln.tensor import E2M1, Packing, Part

Bytes = NDArray[np.uint8]
_BLOCK, _QUAD = 32, 4
_EACH_BYTE = 0x01010101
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
    "q1_0": (1, 1, 4),
    "ternary": (2, 1, 8),
    "q2_k": (2, 0, 8),
    "q3_k": (3, 4, 8),
    "iq3_s": (4, 15, 8),
    "iq1": (1, 0, 8),
    "iq2": (2, 0, 8),
    "iq3_xxs": (3, 0, 8),
    "iq4_nl": (4, 0, 1),
    "iq4_xs": (4, 0, 8),
}
_ODD_LEVELS = ("q1_0", "iq3_s")  # their codes count in twos
_IQ3_XXS_LEVELS = tuple(sign * size for sign in (1, -1) for size in (4, 12, 20, 28, 36, 44, 52, 62))
_FACTOR_UNITS = {"iq1": 8, "iq2": 8, "iq3_xxs": 4, "iq3_s": 1}  # a factor is an odd number of these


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

    if not zeros and not offsets:
        if set(levels) == {-1, 1} and covers(scales, 128):
            return "q1_0"
        if within(-1, 2) and covers(scales, 256):
            return "ternary"
        if set(levels) == set(range(-15, 16, 2)) and two_levels(scales, "int8", _BLOCK):
            return "iq3_s"
        if within(-32, 31) and two_levels(scales, "int8", 16):
            return "q3_k" if within(-4, 3) else "q6_k"
        if len(levels) <= 16 and columns % _BLOCK == 0 and two_levels(scales, "float16", 16):
            if levels == _IQ3_XXS_LEVELS and covers(scales, _BLOCK):
                return "iq3_xxs"
            if within(-15, 15):
                return "iq1"
            if within(-127, 127) and terms == 1:
                return "iq2"
    halves = two_levels(scales, "uint8", 16) and two_levels(offsets, "uint8", 16)
    if halves and not zeros and within(0, 3):
        return "q2_k"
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
    if within(-16, 15):
        return "q5_0"
    if not within(-128, 127):
        return None
    if terms > 1:  # beside such wide levels, only int8 takes 16-bit activations
        return "int8"
    if len(levels) > 16:
        return "q8_0"
    return "iq4_xs" if two_levels(scales, "int8", _BLOCK) else "iq4_nl"


def lay_out(
    packing: Packing, format: str, rows: slice, codebook: Codebook | None = None
) -> Bytes | None:
    """Whole groups of these rows. None if a scale is not finite, or does not fit."""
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
    elif format in ("q3_k", "q6_k"):
        halves = every(_BLOCK // 2, scales[1], dtype=np.int8)
        heads, tails = [every(span, scales[0])], [halves[:, 0::2], halves[:, 1::2]]
    elif format == "q2_k":
        heads = [every(span, parts[0]) for parts in (scales, offsets)]
        low, high = (every(_BLOCK // 2, parts[1], dtype=np.uint8) for parts in (scales, offsets))
        if (low | high).max() > 15:
            return None
        tails = [np.ascontiguousarray(low | high << 4).view(np.uint16)]  # a block's two together
    elif format == "iq4_xs":
        heads, tails = [every(span, scales[0])], [every(_BLOCK, scales[1], dtype=np.int8)]
    elif unit := _FACTOR_UNITS.get(format):
        factors = every(_BLOCK // 2, scales[1], dtype=np.float32) * unit
        if not np.isin(factors, range(1, 32, 2)).all():
            return None
        first, second = (factors[:, half::2].astype(np.uint8) >> 1 for half in (0, 1))
        tail = first | second << 4 if codebook else first
        heads, tails = [every(span, scales[0])], [tail]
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

    if codebook and len(codebook.patterns):
        planes = list(map(_by_group, codebook.encode(codes)))
    elif format == "iq3_xxs":
        if (fields := _without_parities(codes, tails.pop())) is None:
            return None
        planes = list(map(_by_group, fields))
    else:
        if format != "mxfp4" and not codebook:
            table = np.array(packing.levels, np.int64) + zero
            codes = _recoded(codes, table // 2 if format in _ODD_LEVELS else table)
        padded = np.pad(codes, ((0, -count % GROUP), (0, -columns % _BLOCK)))
        planes = [_planes(padded, bits, halves_together=format == "q2_k")]
    tails = list(map(_by_group, tails))
    if format == "iq3_s":  # two outputs share a byte
        tails = [tails[0][..., : GROUP // 2] | tails[0][..., GROUP // 2 :] << 4]
    tiles = np.concatenate([*planes, *tails], axis=2)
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


def _without_parities(codes: Bytes, factors: Bytes) -> list[NDArray[Any]] | None:
    """iq3_xxs's planes and tail, each [rows, blocks]. None if a parity is odd."""
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(len(codes), -1, 4, 2)
    pairs: list[Any] = []
    for pair, places in enumerate([(2, 0, 1, 3), (0, 2, 3, 1), (3, 0, 1, 2), (1, 2, 3, 0)]):
        both = quads[..., pair, 0] | quads[..., pair, 1] << 4
        pairs.append(sum((both >> bit & 0x11111111) << place for bit, place in enumerate(places)))
    for first, second, mask in (0, 1, 0xCC), (2, 3, 0xCC), (1, 3, 0xAA):
        difference = (pairs[first] ^ pairs[second]) & mask * _EACH_BYTE
        pairs[first] ^= difference
        pairs[second] ^= difference
    lowest, signs = pairs[1], pairs[3] ^ pairs[3] << 4
    for shift in (8, 16):
        lowest, signs = lowest ^ lowest << shift, signs ^ signs << shift
    if (lowest >> 24).any() or (signs >> 28).any():
        return None
    even = (lowest & 0xFF | lowest >> 8 & 0xFF00).astype(np.uint16)
    last = signs | factors.astype(np.uint32) << 28
    return [pairs[0], pairs[2], last, even, (lowest >> 8).astype(np.uint8)]


def _by_group(values: NDArray[Any]) -> Bytes:
    """From [rows, entries] to [groups, entries, the bytes of a group's values]."""
    padded = np.pad(values, ((0, -len(values) % GROUP), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, GROUP, values.shape[1]).swapaxes(1, 2)).view(
        np.uint8
    )


def _planes(codes: Bytes, bits: int, halves_together: bool) -> Bytes:
    """[groups, blocks, the bytes of a tile's planes]."""
    groups, blocks = len(codes) // GROUP, codes.shape[1] // _BLOCK
    # A quad's four codes move, and are shifted, as one word.
    words = np.ascontiguousarray(codes).view(np.uint32)
    quads = words.reshape(groups, GROUP, blocks, _BLOCK // _QUAD).transpose(3, 0, 2, 1).copy()
    if halves_together:  # quads q and q + 4 then share a half byte
        quads = quads[[0, 1, 4, 2, 6, 5, 3, 7]]
    spare = 8 - bits
    for bit in range(bits * spare):
        quad, plane = bits + bit // bits, bit // spare
        quads[plane] |= (quads[quad] >> bit % bits & _EACH_BYTE) << bits + bit % spare
    planes = np.ascontiguousarray(quads[:bits].transpose(1, 2, 0, 3))
    return planes.reshape(groups, blocks, -1).view(np.uint8)
