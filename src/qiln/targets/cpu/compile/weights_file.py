"""Writes the weights file, a slab of one tensor at a time."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import CheckpointError
from qiln.progress import warn
from qiln.targets.cpu.compile import block_formats, codebooks
from qiln.targets.cpu.machine import instruction_set
from qiln.targets.cpu.program import Fields, Span
from qiln.tensor import Tensor, raw_bytes

ALIGNMENT = 64  # a cache line
SLAB_WEIGHTS = 2**18  # few enough to share a small matrix between threads
PACKED_SLAB_WEIGHTS = 2**21  # enough to hide the cost of calling numpy
# Where the system can, it maps with huge pages the parts of a file that were written so.
WRITE_BYTES = 2**21


def group_slabs(matrix: Tensor, weights: int) -> list[slice]:
    """Runs of whole groups."""
    outputs, inputs = matrix.shape
    rows = max(1, weights // inputs // _native.GROUP) * _native.GROUP
    return [slice(first, min(first + rows, outputs)) for first in range(0, outputs, rows)]


def damaged(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.name} holds NaN, infinite or absurdly large weights; "
        "the checkpoint is damaged, or its training diverged"
    )


class WeightsFile:
    def __init__(self, file: BinaryIO, workers: Executor) -> None:
        self._file = file
        self.workers = workers
        self._isa = instruction_set()
        self._size = 0
        self._rounded_again = False
        self._pending = bytearray()
        self._codebooks: dict[bytes, Span] = {}  # shared, so that they stay in the caches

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

        def pack(rows: slice) -> NDArray[np.uint8]:
            slab = read_rows(rows)
            out = np.empty(_native.packed_size(format, len(slab), inputs), np.uint8)
            plain = (raw_bytes(slab), tensor.dtype, len(slab), inputs)
            if not _native.pack(self._isa, *plain, column_gains, format, out):
                raise damaged(tensor)
            return out

        offset = self.add_packed(self.workers.map(pack, group_slabs(tensor, SLAB_WEIGHTS)))
        shape = {"format": format, "outputs": outputs, "inputs": inputs}
        return {"offset": offset, **shape, "column_scales": undo, "terms": terms}

    def add_own_values(self, tensor: Tensor, terms: int = 1) -> Fields | None:
        """Stores a packed weight's values as they are. None if no format holds them."""
        (outputs, inputs), packing = tensor.shape, tensor.packing
        if packing is None:
            return None
        format = block_formats.choose_format(packing, inputs, terms)
        runs, codebook = group_slabs(tensor, PACKED_SLAB_WEIGHTS), None
        if codebooks.PATTERNS.get(format or ""):  # these are needed twice, and are slow to read
            codes = np.concatenate(list(self.workers.map(packing.codes.read, runs)))
            packing = replace(packing, codes=replace(packing.codes, read=codes.__getitem__))
        if format in codebooks.PATTERNS:
            codebook = codebooks.make_codebook(packing, format, runs)
            format = format if codebook else None
        if format is None:
            if not self._rounded_again:
                warn(
                    f"the cpu target has no format for weights such as {tensor.name}, so they are "
                    "rounded again, to 8 bits; weights=exact keeps their values"
                )
            self._rounded_again = True
            return None

        def lay_out(rows: slice) -> NDArray[np.uint8]:
            groups = block_formats.lay_out(packing, format, rows, codebook)
            if groups is None:
                raise damaged(tensor)
            return groups

        fields = {"format": format, "outputs": outputs, "inputs": inputs, "terms": terms}
        if packing.order is not None:
            fields["column_order"] = self.add_array(packing.order.astype(np.float32))
        if codebook:
            data = codebook.data()
            if (key := data.tobytes()) not in self._codebooks:
                self._codebooks[key] = self.add_array(data)
            fields["codebook"] = self._codebooks[key]
        return {"offset": self.add_packed(self.workers.map(lay_out, runs)), **fields}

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
