"""The ops that look at one token at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from qiln.graph.dialect import Body, Context, Dialect
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.models.spec import Activation
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

    from qiln.graph.builder import Builder


@dataclass(frozen=True)
class AddPositions(Op):
    """x + table[position + offset]."""

    needs_every_row = True

    x: Value
    table: Tensor
    offset: int = 0
    padding_id: int | None = None  # this token is not counted, and takes the row of its own id

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        rows, limit = matrix_shape(self.table)[0], claims.graph.length or claims.info.max_context
        need_shape(self.table, rows, inputs[0])
        need(limit and 0 <= self.offset <= rows - limit, "does not cover the context")
        if self.padding_id is not None:
            need(0 <= self.padding_id == self.offset - 1, "does not count on from its padding")
            need(claims.graph.whole_inputs and claims.reads("input_ids"), "needs all the tokens")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        tokens = () if self.padding_id is None else ("input_ids", "attention_mask")
        return context.pick("position_ids", *tokens)

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, positions = body.b, body["position_ids"]
        if self.padding_id is not None:
            is_padding = b.op("Equal", body["input_ids"], b.ints(self.padding_id))
            positions = b.positions_of(b.op("Where", is_padding, b.ints(0), body["attention_mask"]))
        rows = b.op("Add", positions, b.ints(self.offset))
        rows = b.op("Max", rows, b.ints(0))  # padding
        return [b.op("Add", body["x"], body.dialect.lookup(b, self.table, rows))]


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of `size` columns, then applies (weight + weight_offset) and bias."""

    works_in_place = True

    x: Value
    kind: Literal["rms", "layer"]
    size: int  # the whole width, or one head
    eps: float
    weight: Tensor | None  # [size]
    bias: Tensor | None = None
    weight_offset: float = 0.0

    def gain(self) -> NDArray[np.float32]:
        if self.weight is None:
            return np.ones(self.size, np.float32)
        return self.weight.as_float32() + np.float32(self.weight_offset)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.size > 0 and inputs[0] % self.size == 0, "has a size that does not fit")
        need(self.eps > 0, "has an epsilon that is not positive")
        need_shape(self.weight, self.size)
        need_shape(self.bias, self.size)
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, dialect, whole = body.b, body.dialect, self.size == body.width
        x = body["x"] if whole else b.reshape(body["x"], 0, 0, -1, self.size)
        gain = dialect.weight(b, self.weight) if self.weight else b.floats(np.ones(self.size))
        if self.weight is not None and self.weight_offset:
            gain = b.op("Add", gain, self.weight_offset)
        if self.kind == "rms":
            x = dialect.rms_norm(b, x, gain, self.eps)
        else:
            centred = b.op("Sub", x, b.op("ReduceMean", x, axes=[-1]))
            x = Dialect.rms_norm(dialect, b, centred, gain, self.eps)  # compilers know this pattern
        x = x if self.bias is None else b.op("Add", x, dialect.weight(b, self.bias))
        return [x if whole else b.reshape(x, 0, 0, body.width)]


@dataclass(frozen=True)
class Activate(Op):
    """kind(x), times `factor` in a gated MLP."""

    works_in_place = True

    x: Value
    kind: Activation
    factor: Value | None = None

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [activate(body.b, self.kind, body["x"], body.given.get("factor"))]


@dataclass(frozen=True)
class AddResidual(Op):
    """x + branch * scale."""

    works_in_place = True

    x: Value
    branch: Value
    scale: float = 1.0

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Add", body["x"], body.b.scaled(body["branch"], self.scale))]


@dataclass(frozen=True)
class Adjust(Op):
    """x * scale; then clamped to [low, high]; then cap * tanh(x / cap)."""

    works_in_place = True

    x: Value
    scale: float = 1.0
    bounds: tuple[float, float] | None = None
    soft_cap: float | None = None

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.bounds is None or self.bounds[0] <= self.bounds[1], "has crossed bounds")
        need(self.soft_cap is None or self.soft_cap > 0, "has a cap that is not positive")
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        x = body.b.op("Mul", body["x"], self.scale)
        x = x if self.bounds is None else body.b.op("Clip", x, *self.bounds)
        return [soft_cap(body.b, x, self.soft_cap)]


@dataclass(frozen=True)
class Multiply(Op):
    works_in_place = True

    x: Value
    factor: Value

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Mul", body["x"], body["factor"])]


@dataclass(frozen=True)
class Gate(Op):
    """x * sigmoid(gate). Each column of `gate` covers an equal run of the columns of x."""

    works_in_place = True

    x: Value
    gate: Value

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(inputs[0] % inputs[1] == 0, "has a gate that does not fit")
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        gate = b.unsqueeze(b.op("Sigmoid", body["gate"]), 3)
        runs = b.op("Concat", b.op("Shape", body["gate"]), b.ints([-1]), axis=0)
        return [b.reshape(b.op("Mul", b.op("Reshape", body["x"], runs), gate), 0, 0, body.width)]


@dataclass(frozen=True)
class Scale(Op):
    """x * weight + bias."""

    works_in_place = True

    x: Value
    weight: Tensor  # [width] or [1]
    bias: Tensor | None = None  # [width]

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.weight.shape in ((1,), (inputs[0],)), "has a weight that does not fit")
        need_shape(self.bias, inputs[0])
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, dialect = body.b, body.dialect
        x = b.op("Mul", body["x"], dialect.weight(b, self.weight))
        return [x if self.bias is None else b.op("Add", x, dialect.weight(b, self.bias))]


@dataclass(frozen=True)
class ScaleByPosition(Op):
    """x * (1 + beta * ln(1 + floor(position / period)))."""

    needs_every_row = works_in_place = True

    x: Value
    beta: float
    period: int

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.period > 0, "has a period that is not positive")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("position_ids")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        periods = b.op("Div", b.op("Max", body["position_ids"], b.ints(0)), b.ints(self.period))
        growth = b.op("Mul", b.op("Log", b.op("Add", b.to_float(periods), 1.0)), self.beta)
        return [b.op("Mul", body["x"], b.unsqueeze(b.op("Add", growth, 1.0), 2))]


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows that want logits. It comes once, after the last layer."""

    x: Value

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("position_ids")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [last_rows(body.b, body["x"], body["position_ids"])]


def last_rows(b: Builder, x: ir.Value, positions: ir.Value) -> ir.Value:
    last = b.op("ArgMax", b.to_int32(positions), axis=1)
    return b.op("GatherND", x, b.unsqueeze(last, 2), batch_dims=1)


def soft_cap(b: Builder, x: ir.Value, cap: float | None) -> ir.Value:
    return x if cap is None else b.op("Mul", b.op("Tanh", b.op("Div", x, cap)), cap)


def activate(b: Builder, kind: Activation, x: ir.Value, factor: ir.Value | None) -> ir.Value:
    match kind:
        case "relu":
            y = b.op("Relu", x)
        case "relu2":
            y = b.op("Mul", b.op("Relu", x), x)
        case "silu" | "quick_gelu":
            y = b.op("Mul", x, b.op("Sigmoid", b.scaled(x, 1 if kind == "silu" else 1.702)))
        case "gelu" | "gelu_tanh":
            if kind == "gelu":
                step = b.op("Erf", b.op("Div", x, math.sqrt(2)))
            else:
                cubic = b.op("Add", x, b.op("Mul", b.op("Pow", x, 3.0), 0.044715))
                step = b.op("Tanh", b.op("Mul", cubic, math.sqrt(2 / math.pi)))
            y = b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", step, 1.0))
    return y if factor is None else b.op("Mul", y, factor)
