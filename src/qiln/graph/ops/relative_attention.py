"""Two-way attention that knows positions by a vector for each distance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.graph.ops.linear import Projection
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class RelativeAttention(Op):
    """With r the table's row for a query's position minus a key's, a head's score is `scale` times

    (q + content_bias) · k  +  (q + position_bias) · keys(r)  +  queries(r) · k
    """

    needs_every_row = True

    q: Value
    k: Value
    v: Value
    heads: int
    scale: float
    table: Tensor
    # The row of each distance from -R to R, in rising order; longer ones count as those.
    # None: the table has just these rows.
    buckets: tuple[int, ...] | None = None
    keys: Projection | None = None
    queries: Projection | None = None
    content_bias: Tensor | None = None  # [width]
    position_bias: Tensor | None = None

    @property
    def rows(self) -> Sequence[int]:
        return self.buckets or range(self.table.shape[0])

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        width, (count, columns), rows = inputs[0], matrix_shape(self.table), list(self.rows)
        need(claims.graph.whole_inputs, "needs the whole input")
        need(set(inputs) == {width} and self.heads > 0 == width % self.heads, "has uneven heads")
        need(self.scale > 0, "has a scale that is not positive")
        fits = len(rows) % 2 and rows == sorted(rows) and 0 <= rows[0] <= rows[-1] < count
        need(fits, "has buckets that do not fit its table")
        for projection in filter(None, (self.keys, self.queries)):
            need(projection.width(claims, columns) == width, "has distances of another width")
        need_shape(self.content_bias, width)
        need_shape(self.position_bias, width)
        return width

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        (rows,) = context.shared("DistanceRows", self.rows, ["position_ids"], self._distance_rows)
        return {"distance_rows": rows, **context.pick("position_ids")}

    def _distance_rows(self, body: Body) -> Sequence[ir.Value]:
        """[batch, 1, queries, keys]."""
        b, positions, radius = body.b, body["position_ids"], len(self.rows) // 2
        distance = b.op("Sub", b.unsqueeze(positions, 1, 3), b.unsqueeze(positions, 1, 2))
        near = b.op("Max", b.op("Min", distance, b.ints(radius)), b.ints(-radius))
        rows = b.op("Add", near, b.ints(radius))
        return [b.op("Gather", b.ints(self.buckets), rows) if self.buckets else rows]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, dialect = body.b, body.dialect

        def by_head(x: ir.Value, *order: int) -> ir.Value:
            return b.transpose(b.reshape(x, 0, 0, self.heads, -1), 0, 2, *(order or (1, 3)))

        def queries(bias: Tensor | None) -> ir.Value:
            q = body["q"] if bias is None else b.op("Add", body["q"], dialect.weight(b, bias))
            return by_head(b.scaled(q, self.scale))

        def vectors(projection: Projection) -> ir.Value:
            return projection.emit(body, b.unsqueeze(dialect.weight(b, self.table), 0))

        scores = b.op("MatMul", queries(self.content_bias), by_head(body["k"], 3, 1))
        rows = b.op("Expand", body["distance_rows"], b.op("Shape", scores))
        if self.keys:
            every = b.op("MatMul", queries(self.position_bias), by_head(vectors(self.keys), 3, 1))
            scores = b.op("Add", scores, b.op("GatherElements", every, rows, axis=3))
        if self.queries:
            scaled = by_head(b.scaled(vectors(self.queries), self.scale))
            every = b.op("MatMul", scaled, by_head(body["k"], 3, 1))
            scores = b.op("Add", scores, b.op("GatherElements", every, rows, axis=2))
        is_real = b.op("Greater", b.unsqueeze(body["position_ids"], 1, 2), b.ints(-1))
        shares = b.op("Softmax", b.op("Where", is_real, scores, dialect.hidden_score), axis=-1)
        mixed = b.transpose(b.op("MatMul", shares, by_head(body["v"])), 0, 2, 1, 3)
        return [b.reshape(mixed, 0, 0, body.width)]
