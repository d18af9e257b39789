"""Writes matrices in the rotated formats."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import UnsupportedError
from qiln.runner import Floats
from qiln.targets.cpu.compile.balance import Balance
from qiln.targets.cpu.compile.weights_file import SLAB_WEIGHTS, WeightsFile, damaged, group_slabs
from qiln.targets.cpu.machine import instruction_set
from qiln.targets.cpu.program import Fields, Span
from qiln.tensor import Tensor, raw_bytes

# As which format each is stored. Packages may also hold plain q8 and q6, which AVX2 sums slower.
STORED = {"q8": "q8_bounded", "q6": "q6_bounded", "q5": "q5", "q4": "q4", "q3": "q3"}
SPLIT_HEAD = "q8_split"


def _mean_row(tensor: Tensor) -> Floats:
    """Rows are added one after another, so every machine finds the same."""
    read_rows, total = tensor.row_reader(), np.zeros(tensor.shape[1])
    with np.errstate(all="ignore"):  # packing names a damaged tensor
        for rows in group_slabs(tensor, SLAB_WEIGHTS):
            total += read_rows(rows).astype(np.float32).sum(axis=0, dtype=np.float64)
    if not np.isfinite(total).all():
        raise damaged(tensor)
    return (total / tensor.shape[0]).astype(np.float32)


class RotatedWriter:
    def __init__(self, file: WeightsFile, balances: Mapping[str, Balance]) -> None:
        self._file, self._balances = file, balances
        self._scales: dict[int, Span] = {}
        self._last: tuple[Balance, _native.RotatedPacker] | None = None

    def add(self, tensor: Tensor, format: str) -> Fields:
        """`format` is a stored one."""
        outputs, inputs = tensor.shape
        if inputs > _native.MAX_ROTATED_INPUTS:
            raise UnsupportedError(
                f"{tensor.name} has {inputs} inputs, and a rotated format allows "
                f"{_native.MAX_ROTATED_INPUTS}; choose mxfp6 or int8"
            )
        balance = self._balances[tensor.name]
        if id(balance) not in self._scales:
            self._scales[id(balance)] = self._file.add_array(1 / balance.gains)
        packer, read_rows = self._packer(balance), tensor.row_reader()

        # What all rows share would only coarsen their levels, and loosen the bounds on logits.
        mean = _mean_row(tensor) if format == SPLIT_HEAD else None
        mean_row = {} if mean is None else {"mean_row": self._file.add_array(mean)}

        def pack(rows: slice) -> NDArray[np.uint8]:
            slab = read_rows(rows) if mean is None else read_rows(rows).astype(np.float32) - mean
            out = np.empty(_native.packed_size(format, len(slab), inputs), np.uint8)
            if not packer.pack(raw_bytes(slab), slab.dtype.name, format, out):
                raise damaged(tensor)
            return out

        slabs = self._file.workers.map(pack, group_slabs(tensor, SLAB_WEIGHTS))
        offset = self._file.add_packed(slabs)
        shape = {"format": format, "outputs": outputs, "inputs": inputs, **mean_row}
        return {"offset": offset, **shape, "column_scales": self._scales[id(balance)]}

    def _packer(self, balance: Balance) -> _native.RotatedPacker:
        """The matrices that share one come one after another."""
        if self._last is None or self._last[0] is not balance:
            directions = np.empty((0, 0)) if balance.directions is None else balance.directions
            packer = _native.RotatedPacker(
                instruction_set(), balance.gains, directions.astype(np.float32)
            )
            self._last = balance, packer
        return self._last[1]
