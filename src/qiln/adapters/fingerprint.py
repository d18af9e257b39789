"""Tells whether a table that PEFT saved beside an adapter is still the base model's."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from qiln.tensor import Tensor

_ROWS_AT_ONCE = 4096


def fingerprint(table: Tensor) -> str:
    """Names a weight's values, and the type in which they were hashed."""
    values = table.read()
    return f"{table.dtype}:{_hash_as(values, values.dtype)}"


def has_fingerprint(values: NDArray[Any], wanted: str) -> bool:
    """`wanted` is a table's fingerprint, then after a space its bias's, if it has one.

    A copy that was widened on loading, say from bfloat16 to float32, still matches.
    """
    import ml_dtypes

    of_table, _, of_bias = wanted.partition(" ")
    type_name, _, digest = (of_bias if values.ndim == 1 else of_table).partition(":")
    types = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    return type_name in types and _hash_as(values, types[type_name]) == digest


def _hash_as(values: NDArray[Any], dtype: DTypeLike) -> str:
    state = xxhash.xxh3_128(str(values.shape).encode())
    with np.errstate(over="ignore"):
        for start in range(0, len(values), _ROWS_AT_ONCE):
            rows = np.ascontiguousarray(values[start : start + _ROWS_AT_ONCE], dtype=dtype)
            state.update(rows.view(np.uint8).data)
    return state.hexdigest()
