"""The ops that a tower has for its patches, beside those of a text encoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need
from qiln.models.spec import MergeKind
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class AddTableRows(Op):
    """x + the sum of table[table_rows] * table_weights, so a table can be resampled to any grid."""

    needs_every_row = works_in_place = True

    x: Value
    table: Tensor  # [rows, width]
    taps: int  # how many rows each token adds

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need("table_rows" in claims.unread, "reads table rows that the graph does not have")
        need(claims.reads("table_rows") and claims.reads("table_weights"), "lacks its weights")
        need(self.taps == claims.graph.table_taps > 0, "does not fit the table rows")
        need(matrix_shape(self.table)[1] == inputs[0], "has a table that does not fit")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("table_rows", "table_weights")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, rows = body.b, body.dialect.lookup(body.b, self.table, body["table_rows"])
        mixed = b.op("MatMul", b.unsqueeze(body["table_weights"], 2), rows)
        return [b.op("Add", body["x"], b.reshape(mixed, 0, 0, body.width))]


@dataclass(frozen=True)
class MergeRows(Op):
    """Makes one row of each `count` neighbours, in place of SelectRows. There may be several."""

    x: Value
    count: int
    kind: MergeKind

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.count == claims.graph.merge, "does not merge as many rows as the graph declares")
        need(claims.graph.whole_inputs, "needs the whole input")
        return inputs[0] * (1 if self.kind == "mean" else self.count)

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, x = body.b, body["x"]
        if self.kind == "mean":
            runs = b.reshape(x, 0, -1, self.count, body.width)
            return [b.op("ReduceMean", runs, axes=[2], keepdims=0)]
        if self.kind == "interleave":
            x = b.transpose(b.reshape(x, 0, -1, self.count, body.width // self.count), 0, 1, 3, 2)
        return [b.reshape(x, 0, -1, body.width)]
