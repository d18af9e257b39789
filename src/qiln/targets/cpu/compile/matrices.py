"""Chooses each matrix's format, and packs it once."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from qiln.graph import ops
from qiln.options import ROTATED
from qiln.runner import Floats
from qiln.targets.cpu import program
from qiln.targets.cpu.compile.balance import Balance
from qiln.targets.cpu.compile.rotated import SPLIT_HEAD, STORED, RotatedWriter
from qiln.targets.cpu.compile.weights_file import WeightsFile
from qiln.tensor import Tensor

# What the sensitive matrices get. It lowers the error by more than the same bytes would elsewhere.
# These are stored formats that read the same rounded input as their neighbours.
FINER = {"q3": "q4", "q4": "q5", "q5": "q6"}


def _head_gains(graph: ops.BlockGraph, head: ops.Linear) -> Floats | None:
    """A column that the final norm amplifies needs finer weights, and a smaller activation."""
    makers = {op.out: op for op in graph.ops}
    source = makers[head.x]
    while isinstance(source, ops.SelectRows | ops.Adjust):
        source = makers[source.x]
    if not isinstance(source, ops.Norm) or source.size != head.projection.weight.shape[1]:
        return None
    gain = np.abs(source.gain())
    median = np.median(gain)
    return np.clip(gain / median, 1, 256).astype(np.float32) if median > 0 else None


def _sensitive(graph: ops.BlockGraph) -> set[str]:
    """The weights that make attention's values, and those after the last layer's attention."""
    values = set()
    for op in reversed(graph.ops):
        if isinstance(op, ops.Attention | ops.RelativeAttention | ops.GiveKv):
            values.add(op.v)
        elif isinstance(op, ops.LatentAttention):
            values.add(op.latent)
        elif isinstance(op, ops.Adjust | ops.Norm) and op.out in values:
            values.add(op.x)
    last = max(index for index, op in enumerate(graph.ops) if op.needs_every_row)
    return {
        op.projection.weight.name
        for index, op in enumerate(graph.ops)
        if isinstance(op, ops.Linear) and (op.out in values or index > last)
    }


class MatrixSink(Protocol):
    """Where the compiler puts matrices."""

    def pack(self, tensor: Tensor, role: str) -> program.Fields:
        """The very same fields, for a matrix that is stored once."""


class Matrices:
    def __init__(
        self,
        model: ops.BlockModel,
        weights: str,
        file: WeightsFile,
        balances: Mapping[str, Balance] | None = None,  # a rotated format needs them
        exceptions: Mapping[str, str] | None = None,  # by a tensor's name, in place of `weights`
    ) -> None:
        self._rotated = RotatedWriter(file, balances or {})
        self._sensitive = {name for graph in model.graphs() for name in _sensitive(graph)}
        self._weights, self._exceptions, self._file = weights, exceptions or {}, file
        self._heads = {
            op.projection.weight.name: (graph, op)
            for graph in reversed(list(model.graphs()))
            for op in graph.ops
            if isinstance(op, ops.Linear) and op.role == "head"
        }
        self._packed: dict[tuple[str, str], program.Fields] = {}

    def pack(self, tensor: Tensor, role: str) -> program.Fields:
        if role == "embedding" and tensor.name in self._heads:
            role = "head"  # tied weights are stored once
        if (tensor.name, role) not in self._packed:
            self._packed[tensor.name, role] = self._pack(tensor, role)
        return self._packed[tensor.name, role]

    def _pack(self, tensor: Tensor, role: str) -> program.Fields:
        weights = self._exceptions.get(tensor.name, self._weights)
        if weights == "exact" or role in ("router", "positions"):
            return self._file.add_matrix(tensor, tensor.dtype)
        if role == "convolution" and weights in ROTATED:  # it is small, and all else rests on it
            return self._rotated.add(tensor, "q8")
        if role in ("convolution", "grouped"):
            return self._file.add_matrix(tensor, "int8")
        if weights == "checkpoint":
            if fields := self._file.add_own_values(tensor, terms=2 if role == "head" else 1):
                return fields
            if role == "body":  # the checkpoint's maker chose to spare it
                return self._file.add_matrix(tensor, "int8")
        if weights in ROTATED and role != "embedding":
            return self._rotated.add(tensor, self._rotated_format(tensor, role, weights))
        if role == "head":
            gains = _head_gains(*self._heads[tensor.name])
            return self._file.add_matrix(tensor, "int8", gains, terms=2)
        return self._file.add_matrix(tensor, "int8" if role == "embedding" else weights)

    def _rotated_format(self, tensor: Tensor, role: str, weights: str) -> str:
        if role == "head":
            graph = self._heads[tensor.name][0]
            # The rules of speech look at every logit, so nothing would be left unread.
            return (
                SPLIT_HEAD if graph.declared.generates and not graph.info.speech else STORED["q8"]
            )
        return (
            FINER.get(weights, STORED[weights])
            if tensor.name in self._sensitive
            else STORED[weights]
        )
