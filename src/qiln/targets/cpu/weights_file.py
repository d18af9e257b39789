"""Writes the weights file, a slab of one tensor at a time."""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import CheckpointError
from qiln.targets.cpu.machine import instruction_set
from qiln.targets.cpu.program import Fields, Span
from qiln.tensor import Tensor, raw_bytes

ALIGNMENT = 64  # a cache line
SLAB_WEIGHTS = 2**18  # few enough to share a small matrix between threads
# Where the system can, it maps with huge pages the parts of a file that were written so.
WRITE_BYTES = 2**21


class WeightsFile:
    def __init__(self, file: BinaryIO, workers: Executor) -> None:
        self._file = file
        self.workers = workers
        self._isa = instruction_set()
        self._size = 0
        self._pending = bytearray()

    def add_array(self, array: NDArray[Any]) -> Span:
        offset = self._align()
        self._write(raw_bytes(array))
        return Span(offset, array.nbytes)

    def add_matrix(
        self,
        tensor: Tensor,
        format: str,
        column_gains: NDArray[np.float32] | None = None,
        terms: int = 1,
    ) -> Fields:
        """With `column_gains`, the columns are stored multiplied by them."""
        undo = None if column_gains is None else self.add_array(1 / column_gains)
        outputs, inputs = tensor.shape
        read_rows = tensor.row_reader()
        rows = max(1, SLAB_WEIGHTS // inputs // _native.GROUP) * _native.GROUP

        def pack(first: int) -> NDArray[np.uint8]:
            slab = read_rows(slice(first, min(first + rows, outputs)))
            out = np.empty(_native.packed_size(format, len(slab), inputs), np.uint8)
            plain = (raw_bytes(slab), tensor.dtype, len(slab), inputs)
            if not _native.pack(self._isa, *plain, column_gains, format, out):
                raise CheckpointError(
                    f"{tensor.name} holds NaN, infinite or absurdly large weights; "
                    "the checkpoint is damaged, or its training diverged"
                )
            return out

        offset = self.add_packed(self.workers.map(pack, range(0, outputs, rows)))
        shape = {"format": format, "outputs": outputs, "inputs": inputs}
        return {"offset": offset, **shape, "column_scales": undo, "terms": terms}

    def add_packed(self, slabs: Iterable[NDArray[np.uint8]]) -> int:
        """Writes them one after another, and returns where they begin."""
        offset = self._align()
        for slab in slabs:
            self._write(slab)
        return offset

    def flush(self) -> None:
        self._file.write(self._pending)
        self._pending.clear()

    def _align(self) -> int:
        self._write(np.zeros(-self._size % ALIGNMENT, np.uint8))
        return self._size

    def _write(self, data: NDArray[np.uint8]) -> None:
        self._size += data.size
        self._pending += data.data
        if whole := len(self._pending) // WRITE_BYTES * WRITE_BYTES:
            self._file.write(self._pending[:whole])
            del self._pending[:whole]
