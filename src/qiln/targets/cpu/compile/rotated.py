"""Writes matrices in the rotated formats."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.errors import UnsupportedError
from qiln.targets.cpu.compile.balance import Balance
from qiln.targets.cpu.compile.weights_file import SLAB_WEIGHTS, WeightsFile, damaged, group_slabs
from qiln.targets.cpu.machine import instruction_set
from qiln.targets.cpu.program import Fields, Span
from qiln.tensor import Tensor, raw_bytes


class RotatedWriter:
    def __init__(self, file: WeightsFile, balances: Mapping[str, Balance]) -> None:
        self._file, self._balances = file, balances
        self._scales: dict[int, Span] = {}
        self._last: tuple[Balance, _native.RotatedPacker] | None = None

    def add(self, tensor: Tensor, format: str) -> Fields:
        outputs, inputs = tensor.shape
        if inputs > _native.MAX_ROTATED_INPUTS:
            raise UnsupportedError(
                f"{tensor.name} has {inputs} inputs, and {format} allows "
                f"{_native.MAX_ROTATED_INPUTS}; choose mxfp6 or int8"
            )
        balance = self._balances[tensor.name]
        if id(balance) not in self._scales:
            self._scales[id(balance)] = self._file.add_array(1 / balance.gains)
        packer, read_rows = self._packer(balance), tensor.row_reader()

        def pack(rows: slice) -> NDArray[np.uint8]:
            slab = read_rows(rows)
            out = np.empty(_native.packed_size(format, len(slab), inputs), np.uint8)
            if not packer.pack(raw_bytes(slab), tensor.dtype, format, out):
                raise damaged(tensor)
            return out

        slabs = self._file.workers.map(pack, group_slabs(tensor, SLAB_WEIGHTS))
        offset = self._file.add_packed(slabs)
        shape = {"format": format, "outputs": outputs, "inputs": inputs}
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
