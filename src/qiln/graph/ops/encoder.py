"""The ops that turn a text into one vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, need_shape
from qiln.info import PoolKind
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class AddTokenTypes(Op):
    """x + table[0], or x + table[1] in the second text of a pair."""

    needs_every_row = works_in_place = True

    x: Value
    table: Tensor  # [2, width]

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        claims.reads("token_type_ids")
        need_shape(self.table, 2, inputs[0])
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("token_type_ids")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        rows = body.dialect.lookup(body.b, self.table, body["token_type_ids"])
        return [body.b.op("Add", body["x"], rows)]


@dataclass(frozen=True)
class Pool(Op):
    """Makes one row of a text's rows, in place of SelectRows. Mean and max start at `pool_from`."""

    x: Value
    kind: PoolKind

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        claims.reads("pool_from")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("position_ids", "pool_from")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, x, positions = body.b, body["x"], body["position_ids"]
        if self.kind == "none":
            return [b.op("Identity", x)]
        if self.kind in ("first", "last"):
            merit = positions if self.kind == "last" else b.op("Equal", positions, b.ints(0))
            row = b.op("ArgMax", b.to_int32(merit), axis=1)
            return [b.op("GatherND", x, b.unsqueeze(row, 2), batch_dims=1)]
        counts = b.unsqueeze(b.op("GreaterOrEqual", positions, body["pool_from"]), 2)
        if self.kind == "max":
            return [
                b.op("ReduceMax", b.op("Where", counts, x, body.dialect.hidden_score), axes=[1])
            ]
        total = b.op("ReduceSum", b.op("Where", counts, x, 0.0), b.ints([1]))
        rows = b.op("ReduceSum", b.to_float(counts), b.ints([1]))
        return [b.op("Div", total, b.op("Max", rows, 1.0))]


@dataclass(frozen=True)
class Tanh(Op):
    works_in_place = True

    x: Value

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Tanh", body["x"])]


@dataclass(frozen=True)
class UnitLength(Op):
    """x / max(|x|, 1e-12)."""

    works_in_place = True

    x: Value

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, x = body.b, body["x"]
        return [b.op("Div", x, b.op("Max", b.op("ReduceL2", x, axes=[-1]), 1e-12))]
