"""Fuses two matrices that the converter parted, and keeps them packed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.tensor import Packing, Part, Tensor, packed


def joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of one, then those of the other, which has the same shape."""
    height, pair = first.shape[0], (first, second)
    shape, one, other = (2 * height, *first.shape[1:]), first.packing, second.packing
    if one is None or other is None or _form(one) != _form(other):
        dtype = first.dtype if first.dtype == second.dtype else "float32"

        def floats() -> NDArray[Any]:
            return np.concatenate([t.read() if t.dtype == dtype else t.as_float32() for t in pair])

        return Tensor(first.name, shape, dtype, floats)
    partners = iter(_parts(other))

    def join(upper: Part) -> Part:
        lower = next(partners)

        def read(rows: slice) -> NDArray[Any]:
            start, stop, _ = rows.indices(2 * height)
            runs = (upper, start, min(stop, height)), (lower, max(start - height, 0), stop - height)
            return np.concatenate([part.read(slice(a, b)) for part, a, b in runs if a < b])

        return Part(upper.dtype, upper.span, read)

    return packed(first.name, shape, one.with_parts(join))


def _parts(packing: Packing) -> list[Part]:
    """In the order in which `with_parts` visits them. ggml's types have no zeros."""
    return [packing.codes, *packing.scales, *packing.offsets]


def _form(packing: Packing) -> object:
    kinds = [(part.dtype, part.span) for part in _parts(packing)]
    return packing.levels, len(packing.scales), kinds
