"""The metadata and tensors of a GGUF file, or of its parts, under their own names."""

import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from qiln.checkpoint.files import LARGEST_TEXT_FILE, refuse_lfs_pointer
from qiln.checkpoint.gguf.blocks import block_tensor
from qiln.checkpoint.unfinished import Extent, refuse_unfinished
from qiln.errors import CheckpointError, UnsupportedError
from qiln.tensor import Tensor
from qiln.wording import first_line, size_text

MOST_TENSORS = 2**16
MOST_SETTINGS = 2**12
MOST_ITEMS = 2**22  # of all the lists together
_LENGTH = struct.Struct("<Q")
_START = struct.Struct("<4sIQQ")


@dataclass(frozen=True)
class Container:
    path: Path  # of the first part
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_container(paths: Sequence[Path]) -> Container:
    parts = [_read_part(path) for path in paths]
    first, tensors = parts[0], {}
    for number, part in enumerate(parts):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (number, len(parts)):
            raise CheckpointError(
                f"{part.path} does not hold the part of a split file that its name says; "
                "give the parts their original names, such as NAME-00001-of-00002.gguf"
            )
        tensors.update(part.tensors)
    count = sum(len(part.tensors) for part in parts)
    if not count == len(tensors) == first.metadata.get("split.tensors.count", count):
        raise CheckpointError(f"the parts of {first.path} do not belong together; fetch them again")
    return Container(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Container:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with np.errstate(over="raise"):
            reader = _Reader(path, mapping)
        metadata = {name: reader.value_of(field) for name, field in reader.fields.items()}
        return Container(path, metadata, _tensors(path, reader, mapping))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise CheckpointError(
            f"{path} is damaged or cut short ({first_line(error)[:200]}); "
            "delete it and fetch it again"
        ) from error


def _check_start(path: Path, start: bytes) -> None:
    refuse_lfs_pointer(path, start)
    if not start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is not a GGUF file; fetch it again")
    _, version, tensors, settings = _START.unpack_from(start)
    if version not in (2, 3):
        raise UnsupportedError(
            f"{path} is not little-endian GGUF of version 2 or 3; convert the model again"
        )
    if tensors > MOST_TENSORS or settings > MOST_SETTINGS:
        raise ValueError(f"it claims over {MOST_TENSORS} tensors or {MOST_SETTINGS} settings")


def _tensors(path: Path, reader: GGUFReader, mapping: mmap.mmap) -> dict[str, Tensor]:
    tensors, extents, end = {}, [], int(reader.data_offset)
    for stored in sorted(reader.tensors, key=lambda stored: stored.data_offset):
        shape = tuple(reversed(stored.shape.tolist()))
        if not 0 <= stored.data_offset - end < reader.alignment:
            raise ValueError(f"{brief(stored.name)} does not follow the tensor before it")
        end = stored.data_offset + stored.n_bytes
        tensors[stored.name] = block_tensor(
            stored.name, shape, stored.tensor_type, mapping, stored.data_offset
        )
        row_bytes = stored.n_bytes // prod(shape[:-1]) if len(shape) > 1 else 0
        extents.append(Extent(stored.name, stored.data_offset, end, row_bytes))
    refuse_unfinished(path, mapping, extents)
    return tensors


class _Reader(GGUFReader):
    """The library's reader trusts every length, and takes seconds over a vocabulary's lists."""

    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self._path, self._mapping = path, mapping
        self._lists: dict[int, list[Any]] = {}  # by where they start
        self._items_left = MOST_ITEMS
        super().__init__(path)

    def value_of(self, field: ReaderField) -> Any:
        if field.types == [GGUFValueType.ARRAY]:
            return self._lists[field.offset + sum(part.nbytes for part in field.parts[:3])]
        if field.types == [GGUFValueType.FLOAT32]:
            return float(str(field.parts[-1][0]))  # 1e-05, as the config had it
        return field.contents()

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        if not 0 <= int(count) * np.dtype(dtype).itemsize <= len(self._mapping) - int(offset):
            raise ValueError("it ends too soon")
        return np.frombuffer(self._mapping, np.dtype(dtype), int(count), int(offset))

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        self._end_of_text(offset)
        return super()._get_str(offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self._mapping, orig_offs)
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its lists claim over {MOST_ITEMS} items")
        items, end = [], orig_offs + 12
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                start, end = end + _LENGTH.size, self._end_of_text(end)
                items.append(self._mapping[start:end].decode(errors="replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            items, end = numbers.tolist(), end + numbers.nbytes
        self._lists[orig_offs] = items
        return (
            end - orig_offs,
            [self._get(orig_offs, np.uint8, end - orig_offs)],
            [0],
            [GGUFValueType.ARRAY],
        )

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _, _, _, sizes, (kind,), _ = field.parts
        if not 1 <= len(sizes) <= 4 or not 0 < sizes.min() <= sizes.max() < 2**31:
            raise ValueError(f"{brief(field.name)} has an impossible shape")
        if kind not in GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"{brief(field.name)} in {self._path} has the tensor type {kind}, which Qiln does "
                "not know; use a file of another type, such as Q4_K_M or Q8_0"
            )
        if sizes[0] % GGML_QUANT_SIZES[GGMLQuantizationType(kind)][0]:
            raise ValueError(f"the rows of {brief(field.name)} are not whole blocks")
        return field

    def _end_of_text(self, offset: int) -> int:
        end: int = offset + _LENGTH.size + _LENGTH.unpack_from(self._mapping, offset)[0]
        if end > len(self._mapping):
            raise ValueError("it ends too soon")
        if end > LARGEST_TEXT_FILE:
            raise ValueError(f"its header is over {size_text(LARGEST_TEXT_FILE)}")
        return end
