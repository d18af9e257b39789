"""Fuses two weights that the converter parted, and keeps them packed."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.tensor import Packing, Part, Tensor, packed


def joined(first: Tensor, second: Tensor, axis: int, interleaved: bool) -> Tensor:
    """The two have one shape. `axis` counts their outputs."""
    shape = (*first.shape[:axis], 2 * first.shape[axis], *first.shape[axis + 1 :])
    one, other = first.packing, second.packing
    if one is None or other is None or axis != len(shape) - 2 or _form(one) != _form(other):
        dtype = first.dtype if first.dtype == second.dtype else "float32"

        def read() -> NDArray[Any]:
            pair = [t.read() if t.dtype == dtype else t.as_float32() for t in (first, second)]
            return np.stack(pair, axis + interleaved).reshape(shape)

        return Tensor(first.name, shape, dtype, read)

    run, partners = 1 if interleaved else first.shape[axis], iter(_parts(other))

    def join(part: Part) -> Part:
        pair = part, next(partners)

        def read(wanted: slice) -> NDArray[Any]:
            rows = np.arange(*wanted.indices(prod(shape[:-1])))
            sides, places = rows // run % 2, rows // (2 * run) * run + rows % run
            taken = {
                side: pair[side].read(slice(own[0], own[-1] + 1))
                for side in (0, 1)
                if len(own := places[sides == side].tolist())
            }
            return np.concatenate(list(taken.values()))[
                np.argsort(np.argsort(sides, kind="stable"))
            ]

        return Part(part.dtype, part.span, read)

    return packed(first.name, shape, one.with_parts(join))


def _parts(packing: Packing) -> list[Part]:
    """In the order in which `with_parts` visits them."""
    parts: list[Part] = []

    def note(part: Part) -> Part:
        parts.append(part)
        return part

    packing.with_parts(note)
    return parts


def _form(packing: Packing) -> object:
    kinds = [(part.dtype, part.span) for part in _parts(packing)]
    return packing.levels, len(packing.scales), kinds
