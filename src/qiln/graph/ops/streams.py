"""The row ops of models that have several residual streams, side by side in one value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body
from qiln.graph.ops.base import Claims, Op, Value, need

if TYPE_CHECKING:
    import onnx_ir as ir


def _stream_width(count: int, inputs: Sequence[int]) -> int:
    need(count > 0 and len(set(inputs)) == 1 and inputs[0] % count == 0, "does not fit its inputs")
    return inputs[0] // count


@dataclass(frozen=True)
class Repeat(Op):
    """x, `count` times over."""

    x: Value
    count: int

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.count > 0, "has a count that is not positive")
        return self.count * inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Tile", body["x"], body.b.ints([1, 1, self.count]))]


@dataclass(frozen=True)
class MeanOfStreams(Op):
    x: Value
    count: int

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        return _stream_width(self.count, inputs)

    def emit(self, body: Body) -> Sequence[ir.Value]:
        streams = body.b.reshape(body["x"], 0, 0, self.count, -1)
        return [body.b.op("ReduceMean", streams, axes=[2], keepdims=0)]


@dataclass(frozen=True)
class Agreement(Op):
    """sign(s) * sqrt(max(|s|, 1e-6)) for each stream, where s = q . k / sqrt(a stream's width)."""

    q: Value
    k: Value
    count: int

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        _stream_width(self.count, inputs)
        return self.count

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        products = b.reshape(b.op("Mul", body["q"], body["k"]), 0, 0, self.count, -1)
        sums = b.op("ReduceSum", products, b.ints([3]), keepdims=0)
        sizes = b.op("Div", b.op("Abs", sums), b.op("Sqrt", b.to_float(b.size(products, 3))))
        return [b.op("Mul", b.op("Sign", sums), b.op("Sqrt", b.op("Max", sizes, 1e-6)))]
