"""Collects ONNX nodes, for the main graph or for the body of a local function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from qiln.tensor import FloatType, Tensor

DATA_TYPES: dict[FloatType, ir.DataType] = {
    "float32": ir.DataType.FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
}


class Builder:
    def __init__(
        self, stored: Callable[[Tensor], ir.Value], literal: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> None:
        self.stored = stored  # gives the value of a weight, as the file holds it
        self.nodes: list[ir.Node] = []
        self.scope = "t"  # starts the name of each new value
        self._literal = literal
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        attributes: Mapping[str, Any],
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[ir.Value]:
        name = f"{self.scope}_{len(self.nodes)}"
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}_{index}"
        self.nodes.append(node)
        return node.outputs

    def op(
        self, op_type: str, *inputs: ir.Value | float, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Adds a node with one output. A number among the inputs becomes a float32 constant."""
        values = [each if isinstance(each, ir.Value) else self.floats(each) for each in inputs]
        return self.node(op_type, values, attributes, domain=domain)[0]

    def constant(self, values: NDArray[Any]) -> ir.Value:
        key = values.dtype.str, values.shape, values.tobytes()
        if key not in self._constants:
            self._constants[key] = self.op("Constant", value=ir.tensor(self._literal(values)))
        return self._constants[key]

    def floats(self, values: ArrayLike) -> ir.Value:
        return self.constant(np.asarray(values, np.float32))

    def ints(self, values: ArrayLike) -> ir.Value:
        return self.constant(np.asarray(values, np.int64))

    def positions_of(self, mask: ir.Value) -> ir.Value:
        """Counts the ones of each row from 0. A zero gets -1."""
        counts = self.op("Mul", self.op("CumSum", mask, self.ints(1)), mask)
        return self.op("Sub", counts, self.ints(1))

    def to_float(self, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=int(ir.DataType.FLOAT))

    def to_int32(self, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=int(ir.DataType.INT32))

    def to_int64(self, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=int(ir.DataType.INT64))

    def scaled(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.op("Mul", x, float(factor))

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        """As in ONNX, a 0 keeps that axis and a -1 takes the rest."""
        return self.op("Reshape", x, self.ints(shape))

    def transpose(self, x: ir.Value, *order: int) -> ir.Value:
        return self.op("Transpose", x, perm=list(order))

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Unsqueeze", x, self.ints(axes))

    def columns(self, x: ir.Value, start: int, stop: int) -> ir.Value:
        return self.op("Slice", x, self.ints([start]), self.ints([stop]), self.ints([-1]))

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def scan(
        self,
        state: ir.Value,
        sequences: Sequence[ir.Value],
        step: Callable[["Builder", ir.Value, Sequence[ir.Value]], tuple[ir.Value, ir.Value]],
    ) -> Sequence[ir.Value]:
        """Runs `step` along axis 1, the tokens. Returns the last state and the stacked outputs."""
        inner = Builder(self.stored, self._literal)
        inner.scope = f"{self.scope}_{len(self.nodes)}_step"
        given = [ir.Value(name=f"{inner.scope}_in{at}") for at in range(1 + len(sequences))]
        outputs = step(inner, given[0], given[1:])
        for value in (*given, *outputs):
            value.type = ir.TensorType(ir.DataType.FLOAT)
        attributes = {
            "body": ir.Graph(given, outputs, nodes=inner.nodes, name=inner.scope),
            "num_scan_inputs": len(sequences),
            "scan_input_axes": [1] * len(sequences),
            "scan_output_axes": [1],
        }
        return self.node("Scan", [state, *sequences], attributes, outputs=2)

    def count_to(self, stop: ir.Value) -> ir.Value:
        return self.op("Range", self.ints(0), stop, self.ints(1))
