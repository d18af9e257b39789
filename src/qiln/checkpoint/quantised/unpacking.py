"""What the readers of quantised safetensors share: checked arrays, bit fields and groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.quantised.settings import Scheme
from qiln.checkpoint.weights import Stored
from qiln.errors import CheckpointError
from qiln.tensor import Packing, Part, PartType, integer_levels

FLOATS = ("float32", "float16", "bfloat16")
Rows = Callable[[slice], NDArray[Any]]


@dataclass(frozen=True)
class Unpacker:
    arrays: dict[str, Stored]  # those that no reader has taken yet
    scheme: Scheme
    holder: str

    def stems(self, ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in self.arrays if name.endswith(ending)]

    def take(self, name: str, types: tuple[str, ...], *shape: int | None) -> Stored:
        """None in `shape` allows any size, and no `shape` allows any shape."""
        if name not in self.arrays:
            self.reject(name, "is missing")
        array = self.arrays.pop(name)
        fits = len(shape) == len(array.shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
        )
        if array.dtype not in types or (shape and not fits):
            self.reject(name, f"is {array.dtype} {list(array.shape)}")
        return array

    def block(self, name: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of a matrix that share each scale of this grid."""
        stated = (
            block
            for block in sorted(self.scheme.blocks)
            if grid == tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
        )
        if shape[0] % grid[0] == shape[1] % grid[1] == 0:
            return next(stated, (shape[0] // grid[0], shape[1] // grid[1]))
        return next(stated, None) or self.reject(name, f"has {list(grid)} scales for {list(shape)}")

    def column_order(self, name: str, columns: int, span: int) -> NDArray[np.int32] | None:
        """From `g_idx`, which gives each column's group. Sorting by it makes the groups runs."""
        if name not in self.arrays and not (self.scheme.needs_order and span < columns):
            return None
        groups = self.take(name, ("int32", "int64"), columns).read()
        in_runs = np.arange(columns) // span
        if np.array_equal(groups, in_runs) or (groups == -1).all():  # the second: never set
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_runs):
            self.reject(name, f"does not put {span} columns in each group")
        return order

    def reject(self, name: str, fault: str) -> NoReturn:
        raise CheckpointError(
            f"{name} in {self.holder} {fault}, which does not fit a {self.scheme.method} "
            "checkpoint with this config.json; fetch it again"
        )


def bit_fields(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Reads each row of words as a run of fields, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(data), -1)
    digits = np.unpackbits(data, axis=1, count=data.shape[1] * 8 // bits * bits, bitorder="little")
    return np.packbits(digits.reshape(len(data), -1, bits), axis=2, bitorder="little")[..., 0]


def scale_part(scales: Stored, span: int, read: Rows) -> Part:
    return Part(cast(PartType, scales.dtype), span, read)


def integer_packing(
    bits: int,
    codes: Rows,
    scales: Part,
    zeros: Rows | None,
    order: NDArray[np.int32] | None = None,
) -> Packing:
    """`codes` gives the weight's own columns. Without `zeros`, the middle code is zero."""
    middle = 2 ** (bits - 1)
    ordered = Part("uint8", 1, codes if order is None else lambda rows: codes(rows)[:, order])
    symmetric = Packing(integer_levels(bits, middle), ordered, (scales,), order=order)
    if zeros is None or (zeros(slice(None)) == middle).all():
        return symmetric
    return replace(symmetric, levels=integer_levels(bits), zeros=Part("uint8", scales.span, zeros))
