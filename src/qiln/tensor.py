"""A weight that is read only when it is needed, so that memory follows one tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatType = Literal["float32", "float16", "bfloat16"]
PartType = FloatType | Literal["uint8", "int8", "float8_e8m0fnu"]

# What the four-bit codes of MXFP4 stand for.
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_SLAB_WEIGHTS = 2**20
DIGITS = 4  # of 16 bits each, in which floats hold a 64-bit integer exactly


@dataclass(frozen=True)
class Part:
    """One array of a packed matrix. It has a row for each of the matrix's rows."""

    dtype: PartType
    span: int  # the columns that share an entry; a row's last entry may cover fewer
    read: Callable[[slice], NDArray[Any]]  # the rows start:stop

    def spread(self, rows: slice, columns: int) -> NDArray[np.float32]:
        """A float for every weight."""
        values = self.read(rows).astype(np.float32)
        return np.repeat(values, min(self.span, columns), axis=1)[:, :columns]


@dataclass(frozen=True)
class Packing:
    """weight = (levels[code] - zero) * the product of `scales` + the product of `offsets`.

    The arithmetic is float32. A stack of matrices counts as one matrix, with all their rows.
    """

    levels: tuple[float, ...]  # 2**bits of them, for 1 to 8 bits
    codes: Part  # uint8, with a span of 1
    scales: tuple[Part, ...]
    zeros: Part | None = None  # uint8
    offsets: tuple[Part, ...] = ()
    # The parts' column j is the weight's column order[j].
    order: NDArray[np.int32] | None = None

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    def expand(self, rows: slice) -> NDArray[np.float32]:
        values: NDArray[np.float32] = np.array(self.levels, np.float32)[self.codes.read(rows)]
        columns = values.shape[1]
        # Damaged scales give NaN here, which compiling reports by the tensor's name.
        with np.errstate(invalid="ignore", over="ignore"):
            if self.zeros:
                values -= self.zeros.spread(rows, columns)
            values *= prod(part.spread(rows, columns) for part in self.scales)
            if self.offsets:
                values += prod(part.spread(rows, columns) for part in self.offsets)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def with_parts(self, change: Callable[[Part], Part]) -> "Packing":
        return replace(
            self,
            codes=change(self.codes),
            scales=tuple(map(change, self.scales)),
            zeros=self.zeros and change(self.zeros),
            offsets=tuple(map(change, self.offsets)),
        )


@dataclass(frozen=True)
class Tensor:
    """Two tensors of one graph that have the same name are the same weight (tied)."""

    name: str
    shape: tuple[int, ...]
    dtype: FloatType
    # The values in their own type; often a read-only view of a mapped file, not always contiguous.
    read: Callable[[], NDArray[Any]] = field(compare=False, repr=False)
    # Of a quantised weight: what `read` expands.
    packing: Packing | None = field(default=None, compare=False, repr=False)
    # What this is the transpose of, so that transposing it back finds the packing again.
    transpose_of: "Tensor | None" = field(default=None, compare=False, repr=False)

    def as_float32(self) -> NDArray[np.float32]:
        return np.ascontiguousarray(self.read(), dtype=np.float32)

    def row_reader(self) -> Callable[[slice], NDArray[Any]]:
        """Gives runs of a matrix's rows. A packed one is never expanded whole."""
        return self.packing.expand if self.packing else self.read().__getitem__


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_digits(name: str, integers: ArrayLike) -> Tensor:
    """A few 64-bit constants, so that they can travel among the weights."""
    digits = np.array(integers, "<i8").reshape(-1, 1).view("<u2").astype(np.float32)
    return Tensor(name, digits.shape, "float32", digits.copy)


def from_digits(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.as_float32().astype("<u2").view("<u8").ravel().tolist())


def integer_levels(bits: int, zero: int = 0) -> tuple[float, ...]:
    return tuple(float(code - zero) for code in range(2**bits))


def slabs(rows: int, columns: int) -> list[slice]:
    """Runs of rows that are small enough to expand at once."""
    step = max(1, _SLAB_WEIGHTS // max(columns, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def packed(name: str, shape: tuple[int, ...], packing: Packing) -> Tensor:
    def read() -> NDArray[np.float32]:
        values = np.empty((prod(shape[:-1]), shape[-1]), np.float32)
        for rows in slabs(*values.shape):
            values[rows] = packing.expand(rows)
        return values.reshape(shape)

    return Tensor(name, shape, "float32", read, packing)


def mxfp4(
    name: str,
    shape: tuple[int, ...],
    blocks: Callable[[], NDArray[np.uint8]],
    exponents: Callable[[], NDArray[np.uint8]],
) -> Tensor:
    """From two codes a byte, the first in the low half, and an E8M0 byte for each 32 columns."""
    import ml_dtypes

    def codes(rows: slice) -> NDArray[np.uint8]:
        pairs = blocks().reshape(-1, shape[-1] // 2)[rows]
        return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, shape[-1])

    def scales(rows: slice) -> NDArray[Any]:
        found: NDArray[Any] = exponents().reshape(-1, shape[-1] // 32)[rows]
        return np.asarray(found.view(ml_dtypes.float8_e8m0fnu))

    parts = Part("uint8", 1, codes), (Part("float8_e8m0fnu", 32, scales),)
    return packed(name, shape, Packing(E2M1, *parts))


def transposed(source: Tensor) -> Tensor:
    """Swaps the last two axes."""
    if source.transpose_of is not None:
        return replace(source.transpose_of, name=source.name)
    shape = (*source.shape[:-2], source.shape[-1], source.shape[-2])
    return Tensor(
        source.name, shape, source.dtype, lambda: source.read().swapaxes(-1, -2), None, source
    )


def take_rows(source: Tensor, rows: ArrayLike) -> Tensor:
    """These entries of the first axis. A packed weight stays packed."""
    index = np.asarray(rows, np.int64)
    shape = (len(index), *source.shape[1:])
    if np.array_equal(index, np.arange(source.shape[0])):
        return source
    if source.packing is None or len(shape) == 1:
        pick = _slice_or_list(index)
        return Tensor(source.name, shape, source.dtype, lambda: source.read()[pick])
    inner = prod(shape[1:-1])
    flat = (index[:, None] * inner + np.arange(inner)).ravel()

    def picked(part: Part) -> Part:
        def read(wanted: slice) -> NDArray[Any]:
            first, last = int(flat[wanted].min()), int(flat[wanted].max())
            return part.read(slice(first, last + 1))[_slice_or_list(flat[wanted] - first)]

        return replace(part, read=read)

    return packed(source.name, shape, source.packing.with_parts(picked))


def take_matrix(stack: Tensor, index: int) -> Tensor:
    """One matrix of a stack, such as one expert's. A packed weight stays packed."""
    if stack.transpose_of is not None:
        return transposed(take_matrix(transposed(stack), index))
    if (packing := take_rows(stack, [index]).packing) is not None:
        return packed(stack.name, stack.shape[1:], packing)
    return Tensor(stack.name, stack.shape[1:], stack.dtype, lambda: stack.read()[index])


def permute_columns(source: Tensor, columns: ArrayLike) -> Tensor:
    """source[..., columns], where each column occurs once. A packed weight stays packed."""
    index, packing = np.asarray(columns, np.int64), source.packing
    if packing is None:
        return Tensor(source.name, source.shape, source.dtype, lambda: source.read()[..., index])
    places = np.argsort(index).astype(np.int32)
    order = places if packing.order is None else places[packing.order]
    return packed(source.name, source.shape, replace(packing, order=order))


def _slice_or_list(index: NDArray[np.int64]) -> slice | NDArray[np.int64]:
    """Evenly spaced rows become a slice, so that they stay a view of the mapped file."""
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    if len(index) and step > 0 and (np.diff(index) == step).all():
        return slice(int(index[0]), int(index[-1]) + 1, step)
    return index
