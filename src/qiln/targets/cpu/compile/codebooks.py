"""What the codes of an IQ format stand for. native/kernels/blocks/codebook_formats.h reads it.

The smallest IQ types name runs of weights from a fixed grid. A packed weight holds those runs
spelt out, so its codebook is the list of the different ones that occur in it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.tensor import Packing, raw_bytes

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
# For each format, the patterns that it can name.
PATTERNS = {"iq1": 4096, "iq2": 1024, "iq4_nl": 0, "iq4_xs": 0}
_SIZES, _SIGNS = 0x33333333, 0x44444444  # in iq2, whose signs are stored apart


@dataclass(frozen=True)
class Codebook:
    format: str
    levels: NDArray[np.int8]  # 16
    recoding: Bytes  # from the packed weight's codes to indices of `levels`
    patterns: Words  # sorted

    def data(self) -> Bytes:
        unused = PATTERNS[self.format] - len(self.patterns)
        parts = np.tile(self.levels, 4), np.pad(self.patterns, (0, unused))
        return np.concatenate([raw_bytes(part) for part in parts])

    def encode(self, codes: Bytes) -> list[Words | Bytes]:
        """A tile's planes, and then its indices' high bits. Each is [rows, blocks]."""
        pairs = _pairs(self.recoding, codes)
        indices = np.searchsorted(self.patterns, _patterns(self.format, pairs)).astype(np.uint16)
        indices = indices.reshape(len(codes), pairs.shape[1] // 4, -1)
        low = indices.astype(np.uint8).view(np.uint32)[..., 0]
        high = [(indices[..., i] >> 8).astype(np.uint8) for i in range(4)]
        if self.format == "iq1":
            return [low, _merged(high[:2], 4), _merged(high[2:], 4)]
        return [
            low,
            _merged([(pairs[:, i::4] & _SIGNS) >> 2 for i in range(4)], 1),
            _merged(high, 2),
        ]


def make_codebook(packing: Packing, format: str, slabs: Iterable[slice]) -> Codebook | None:
    """None if the weight has more levels or patterns than the format can name."""
    values = np.array(packing.levels, np.int8)
    levels, recoding = values, np.arange(len(values))
    if format == "iq2":
        sizes, places = np.unique(np.abs(values), return_inverse=True)
        sizes = np.pad(sizes, (0, max(0, 4 - len(sizes))))
        levels, recoding = np.concatenate([sizes, -sizes]), places + 4 * (values < 0)
    if PATTERNS[format] and len(levels) > 8:
        return None
    table, patterns = recoding.astype(np.uint8), np.empty(0, np.uint32)
    for rows in slabs if PATTERNS[format] else ():
        found = _patterns(format, _pairs(table, packing.codes.read(rows)))
        ordered = np.sort(np.concatenate([patterns, found.ravel()]))  # np.unique hashes, slowly
        patterns = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        if len(patterns) > PATTERNS[format]:
            return None
    return Codebook(format, np.pad(levels, (0, 16 - len(levels))), table, patterns)


def _pairs(recoding: Bytes, codes: Bytes) -> Words:
    """A word for each two quads, with the first's codes in the low halves of its bytes."""
    recoded = codes.tobytes().translate(recoding.tobytes().ljust(256, b"\0"))
    quads = np.frombuffer(recoded, np.uint32).reshape(len(codes), -1)
    return _merged([quads[:, 0::2], quads[:, 1::2]], 4)


def _patterns(format: str, pairs: Words) -> Words:
    return pairs & np.uint32(_SIZES) if format == "iq2" else pairs


def _merged(fields: list[NDArray[Any]], bits: int) -> NDArray[Any]:
    """The first field lowest."""
    shifted = (field << bits * place for place, field in enumerate(fields))
    return np.asarray(reduce(np.bitwise_or, shifted))
