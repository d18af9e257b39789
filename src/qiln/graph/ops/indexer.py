"""The indexer of sparse attention, which chooses the groups of positions that a query sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.interface import cache_names
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.info import KvShape

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class ChooseGroups(Op):
    """The numbers of the `count` best groups that are complete, in any order, and then -1s.

    Group n is the `group` positions from n * group on, and its key is the k of the last of them.
    Its score is the sum of relu(q . k) over the heads of q. Of equals, the earlier wins. The cache
    keeps the first half of k as a key, and the second as a value.
    """

    needs_every_row = True

    q: Value
    k: Value
    layer: int  # indexes `GraphInfo.kv`
    group: int
    count: int

    @property
    def retained(self) -> tuple[str, ...]:
        return cache_names(self.layer)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        caches = claims.graph.kv
        need(inputs[0] % inputs[1] == inputs[1] % 2 == 0, "does not fit its inputs")
        need(self.group > 0 and self.count > 0, "chooses nothing")
        need(self.layer == len(claims.windows) < len(caches), "is out of order")
        need(caches[self.layer] == KvShape(1, inputs[1] // 2), "does not fit its cache")
        claims.windows.append(None)
        return self.count

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs = context.pick("position_ids", "key_positions")
        if self.retained[0] not in context.values:
            return inputs
        caches = {name.partition(".")[0]: context.values[name] for name in self.retained}
        return caches | inputs | context.pick("batch_index")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, positions, written = body.b, body["position_ids"], []
        keys = b.unsqueeze(body["k"], 1)
        if "past_key" in body.given:
            slots, halves = body.given.get("batch_index"), b.reshape(keys, 0, 0, 0, 2, -1)
            for side, name in enumerate(("past_key", "past_value")):
                half = b.op("Gather", halves, b.ints(side), axis=3)
                written.append(body.dialect.cache_write(b, body[name], positions, half, slots, 1))
            read = (
                body.dialect.cache_read(b, x, positions, slots, is_value=False) for x in written
            )
            keys = b.op("Concat", *read, axis=3)
        by_head = b.op("Concat", b.ints([0, 0, -1]), b.columns(b.op("Shape", keys), 3, 4), axis=0)
        products = b.op(
            "MatMul", b.op("Reshape", body["q"], by_head), b.transpose(keys, 0, 1, 3, 2)
        )
        scores = b.op("ReduceSum", b.op("Relu", products), b.ints([2]), keepdims=0)

        places, group = b.unsqueeze(body["key_positions"], 1), b.ints(self.group)
        is_last = b.op("Equal", b.op("Mod", places, group), b.ints(self.group - 1))
        is_last = b.op("And", is_last, b.op("Greater", places, b.ints(-1)))
        complete = b.op("And", is_last, b.op("LessOrEqual", places, b.unsqueeze(positions, 2)))
        spare = b.ints([0, 0, 0, 0, 0, self.count])  # a short context has fewer than `count`
        scores = b.op("Pad", b.op("Where", complete, scores, -1.0), spare, -1.0)
        numbers = b.op("Where", complete, b.to_float(b.op("Div", places, group)), -1.0)
        _, best = b.node("TopK", [scores, b.ints([self.count])], {"axis": 2}, outputs=2)
        return [b.op("GatherElements", b.op("Pad", numbers, spare, -1.0), best, axis=2), *written]


def in_chosen_groups(body: Body, group: int) -> ir.Value:
    """Whether a key's group is in `chosen`, or is not complete: [batch, 1, tokens, context]."""
    b, size = body.b, body.b.ints(group)
    owners = b.unsqueeze(b.op("Div", b.op("Max", body["key_positions"], b.ints(0)), size), 1)
    complete = b.unsqueeze(b.op("Div", b.op("Add", body["position_ids"], b.ints(1)), size), 2)
    unfinished = b.op("GreaterOrEqual", owners, complete)
    shape = b.op("Shape", unfinished)
    # One more column takes the -1s.
    marks = b.op("Expand", 0.0, b.op("Add", shape, b.ints([0, 0, 1])))
    chosen = b.to_int64(body["chosen"])
    marks = b.op("ScatterElements", marks, chosen, b.op("Add", body["chosen"], 1.0), axis=2)
    marked = b.op("GatherElements", marks, b.op("Expand", owners, shape), axis=2)
    return b.unsqueeze(b.op("Or", b.op("Greater", marked, 0.0), unfinished), 1)
