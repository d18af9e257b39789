"""Lazy changes to tensors, which undo what a converter did to them."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.tensor import Packing, Part, Tensor, packed

Change = Callable[[Tensor], Tensor]


def mapped(change: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Change:
    """A change to the values of a small tensor."""

    def read(tensor: Tensor) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # compiling reports what is not finite by name
            return change(tensor.as_float32())

    return lambda tensor: Tensor(tensor.name, tensor.shape, "float32", lambda: read(tensor))


def reshaped(shape_of: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Change:
    def change(tensor: Tensor) -> Tensor:
        shape = shape_of(tensor.shape)
        return Tensor(tensor.name, shape, tensor.dtype, lambda: tensor.read().reshape(shape))

    return change


flattened = reshaped(lambda shape: (prod(shape),))
as_convolution = reshaped(lambda shape: (shape[0], 1, prod(shape[1:])))
less_one = mapped(lambda gains: gains - 1)  # for families that add 1 to each gain as they run


def joined(*tensors: Tensor) -> Tensor:
    """The rows of one after those of another, still packed. All have the same shape."""
    first, height = tensors[0], tensors[0].shape[0]
    shape = (len(tensors) * height, *first.shape[1:])
    packings = [t.packing for t in tensors if t.packing and len(shape) > 1]
    if len(packings) < len(tensors) or any(_form(p) != _form(packings[0]) for p in packings):
        dtype = first.dtype if all(t.dtype == first.dtype for t in tensors) else "float32"

        def floats() -> NDArray[Any]:
            return np.concatenate(
                [t.read() if t.dtype == dtype else t.as_float32() for t in tensors]
            )

        return Tensor(first.name, shape, dtype, floats)
    partners = zip(*map(_parts, packings), strict=True)

    def join(top: Part) -> Part:
        parts = next(partners)

        def read(rows: slice) -> NDArray[Any]:
            start, stop, _ = rows.indices(shape[0])
            tops = range(0, shape[0], height)
            runs = (slice(max(start - row, 0), min(stop - row, height)) for row in tops)
            pairs = zip(parts, runs, strict=True)
            return np.concatenate([part.read(run) for part, run in pairs if run.start < run.stop])

        return Part(top.dtype, top.span, read)

    return packed(first.name, shape, packings[0].with_parts(join))


def _parts(packing: Packing) -> list[Part]:
    """In the order in which `with_parts` visits them. ggml's types have no zeros."""
    return [packing.codes, *packing.scales, *packing.offsets]


def _form(packing: Packing) -> object:
    kinds = [(part.dtype, part.span) for part in _parts(packing)]
    return packing.levels, len(packing.scales), kinds
