"""The ops by which rows pass from one graph to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.info import Output

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class TakeRows(Op):
    """The input `rows`. With x, only the tokens of `row_mask` take theirs; the rest keep x.

    A row may have several parts of `size` columns. The first replaces x, and later ones add to it.
    """

    needs_every_row = works_in_place = True

    x: Value | None
    size: int
    part: int = 0

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(claims.reads("rows"), "takes rows that the graph does not have")
        need(claims.row_columns == self.part * self.size, "takes a part out of turn")
        claims.row_columns += self.size
        fits = self.size == claims.graph.row_width or (inputs and self.size > 0)
        need(fits and claims.row_columns <= claims.graph.row_width, "does not fit the rows")
        need(claims.reads("row_mask") == bool(inputs), "needs row_mask with x, and only then")
        need(all(each == self.size for each in inputs), "does not fit its input")
        return self.size

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("rows", "row_mask")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        if self.x is None:
            return [b.op("Identity", body["rows"])]
        taken = b.unsqueeze(b.op("Greater", body["row_mask"], b.ints(0)), 2)
        rows = b.columns(body["rows"], self.part * self.size, (self.part + 1) * self.size)
        if self.part:
            rows = b.op("Add", body["x"], rows)
        return [b.op("Where", taken, rows, body["x"])]


@dataclass(frozen=True)
class JoinColumns(Op):
    """x, then y, in each row."""

    x: Value
    y: Value

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        return sum(inputs)

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Concat", body["x"], body["y"], axis=2)]


@dataclass(frozen=True)
class SideOutput(Op):
    """Gives x to the caller, beside the graph's result. It comes after the rows are selected."""

    x: Value
    name: Output

    @property
    def side_output(self) -> Output:
        return self.name

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.name not in claims.side_outputs, "repeats an output")
        claims.give(self.name, inputs[0])
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Identity", body["x"])]
