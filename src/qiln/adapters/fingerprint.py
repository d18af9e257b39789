"""Tells whether a table that PEFT saved beside an adapter is still the base model's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from qiln.tensor import Tensor

_ROWS_AT_ONCE = 4096


def fingerprint(table: Tensor) -> str:
    """Names a weight's values, and the type in which they were hashed."""
    read = table.row_reader() if len(table.shape) == 2 else table.read().__getitem__
    return f"{table.dtype}:{_hash_as(table.shape, read, None)}"


def has_fingerprint(values: NDArray[Any], wanted: str) -> bool:
    """`wanted` is a table's fingerprint, then after a space its bias's, if it has one.

    A copy that was widened on loading, say from bfloat16 to float32, still matches.
    """
    import ml_dtypes

    of_table, _, of_bias = wanted.partition(" ")
    type_name, _, digest = (of_bias if values.ndim == 1 else of_table).partition(":")
    types = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    return type_name in types and digest == _hash_as(
        values.shape, values.__getitem__, types[type_name]
    )


def _hash_as(
    shape: tuple[int, ...], read: Callable[[slice], NDArray[Any]], dtype: DTypeLike | None
) -> str:
    state = xxhash.xxh3_128(str(tuple(shape)).encode())
    with np.errstate(over="ignore"):
        for start in range(0, shape[0], _ROWS_AT_ONCE):
            rows = np.ascontiguousarray(
                read(slice(start, min(start + _ROWS_AT_ONCE, shape[0]))), dtype
            )
            state.update(rows.view(np.uint8).data)
    return state.hexdigest()
