"""A weight that is read only when it is needed, so that memory follows one tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FloatType = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Tensor:
    """Two tensors of one graph that have the same name are the same weight (tied)."""

    name: str
    shape: tuple[int, ...]
    dtype: FloatType
    # The values in their own type; often a read-only view of a mapped file, not always contiguous.
    read: Callable[[], NDArray[Any]] = field(compare=False, repr=False)

    def as_float32(self) -> NDArray[np.float32]:
        return np.ascontiguousarray(self.read(), dtype=np.float32)


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
