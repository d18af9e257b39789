"""A processor's arrays, checked as they are taken, and put back into the form of pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from QEfficient._errors import ProcessorOutputError
from qiln.media.pixels import Scaling

Array = NDArray[Any]


class _AsGiven(Scaling):
    def floats(self, pixels: Array) -> NDArray[np.float32]:
        return pixels


# A processor has scaled its values already, so tiles hold those in place of bytes.
AS_GIVEN = _AsGiven(1.0, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), resample=0)


class Arrays:
    """In a shape, None stands for any size."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def has(self, name: str) -> bool:
        return self._given.get(name) is not None

    def floats(self, name: str, *shape: int | None) -> Array:
        return self._take(name, "f", "floats", shape).astype(np.float32, copy=False)

    def integers(self, name: str, *shape: int | None) -> Array:
        return self._take(name, "iub", "integers", shape)

    def squares(self, side: int) -> Array:
        """[pictures, side, side, 3], for a tower with one size of input."""
        return self.floats("pixel_values", None, 3, side, side).transpose(0, 2, 3, 1)

    def _take(self, name: str, kinds: str, what: str, shape: tuple[int | None, ...]) -> Array:
        if not self.has(name):
            raise ProcessorOutputError(f"the inputs lack {name}; pass all that the processor gave")
        value = self._given[name]
        if hasattr(value, "detach"):  # numpy lacks torch's bfloat16
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        try:
            array = np.asarray(value)
        except ValueError:
            raise ProcessorOutputError(f"{name} has unequal rows; ask for padding=True") from None
        sizes = zip(shape, array.shape, strict=False)
        fits = array.ndim == len(shape) and all(want in (None, got) for want, got in sizes)
        if not fits or array.dtype.kind not in kinds:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ProcessorOutputError(
                f"{name} must be {what} of shape [{wanted}], not {array.dtype} of "
                f"{list(array.shape)}; use this model's own processor"
            )
        return array


def require(holds: Any, fault: str) -> None:
    if not holds:
        raise ProcessorOutputError(f"{fault}; use this model's own processor")


def channels_last(picture: Array) -> Array:
    return picture.transpose(1, 2, 0)


def from_pixel_rows(patches: Array, rows: int, columns: int, side: int, block: int) -> Array:
    """From patches that go row by row, each with its values by row, column and colour."""
    whole = min(rows, columns) > 0 and rows % block == columns % block == 0
    require(whole and rows * columns <= len(patches), f"{rows} by {columns} patches do not fit")
    grid = patches[: rows * columns].reshape(rows, columns, side, side, 3)
    return grid.swapaxes(1, 2).reshape(rows * side, columns * side, 3)
