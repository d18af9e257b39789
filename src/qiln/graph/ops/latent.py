"""Latent attention, in its absorbed form: heads attend to the compressed rows themselves.

Expanding the rows would be cheaper for a long prompt, but would round differently from decoding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.interface import cache_names
from qiln.graph.ops.attention import visible_keys
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.graph.ops.linear import Projection
from qiln.info import KvShape

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class LinearByHead(Op):
    """Each equal run of a row's columns goes through its own projection."""

    x: Value
    projections: tuple[Projection, ...]

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        heads = len(self.projections)
        need(heads and inputs[0] % heads == 0, "does not fit its input")
        outputs = {each.width(claims, inputs[0] // heads) for each in self.projections}
        need(len(outputs) == 1, "has heads of different sizes")
        return heads * outputs.pop()

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, size = body.b, self.projections[0].weight.shape[1]
        heads = (
            each.emit(body, b.columns(body["x"], head * size, (head + 1) * size))
            for head, each in enumerate(self.projections)
        )
        return [b.op("Concat", *heads, axis=2)]


@dataclass(frozen=True)
class LatentAttention(Op):
    """Causal. Each head's score is (q . latent + q_rotary . k_rotary) * scale, and its value the
    latent. As in transformers, `past_key` keeps the latent and `past_value` the rotated key."""

    needs_every_row = True

    q: Value
    q_rotary: Value
    latent: Value
    k_rotary: Value
    layer: int  # indexes `GraphInfo.kv`
    heads: int
    scale: float

    @property
    def retained(self) -> tuple[str, ...]:
        return cache_names(self.layer)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        q, q_rotary, rank, rotary = inputs
        need((q, q_rotary) == (self.heads * rank, self.heads * rotary), "does not fit its inputs")
        need(not claims.graph.borrows_kv, "writes a cache that the graph only borrows")
        need(self.layer == len(claims.windows) < len(claims.graph.kv), "is out of order")
        need(
            claims.graph.kv[self.layer] == KvShape(1, rank, None, rotary), "does not fit its cache"
        )
        claims.windows.append(None)
        return q

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs = {"visible": visible_keys(context)}
        if self.retained[0] not in context.values:
            return inputs
        caches = {name.partition(".")[0]: context.values[name] for name in self.retained}
        return inputs | caches | context.pick("position_ids", "batch_index")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, dialect = body.b, body.dialect
        written: list[ir.Value] = []
        latent, keys = (b.unsqueeze(body[name], 1) for name in ("latent", "k_rotary"))
        if "past_key" in body.given:
            positions, slots = body["position_ids"], body.given.get("batch_index")
            written = [
                dialect.cache_write(b, body[past], positions, fresh, slots, 1)
                for past, fresh in (("past_key", latent), ("past_value", keys))
            ]
            latent = dialect.cache_read(b, written[0], positions, slots, is_value=True)
            keys = dialect.cache_read(b, written[1], positions, slots, is_value=False)

        def by_head(x: ir.Value, groups: int) -> ir.Value:
            return b.reshape(x, 0, groups, -1, 0)

        def product(name: str, rows: ir.Value) -> ir.Value:
            heads = b.transpose(b.reshape(body[name], 0, 0, self.heads, -1), 0, 2, 1, 3)
            queries = by_head(b.scaled(heads, self.scale), 1)
            return b.op("MatMul", queries, b.transpose(rows, 0, 1, 3, 2))

        scores = by_head(b.op("Add", product("q", latent), product("q_rotary", keys)), self.heads)
        scores = b.op("Where", body["visible"], scores, dialect.hidden_score)
        mixed = b.op("MatMul", by_head(b.op("Softmax", scores, axis=-1), 1), latent)
        mixed = b.transpose(by_head(mixed, self.heads), 0, 2, 1, 3)
        return [b.reshape(mixed, 0, 0, body.width), *written]
