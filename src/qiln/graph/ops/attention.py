"""Attention over a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.graph.ops.rowwise import soft_cap
from qiln.info import KvShape


@dataclass(frozen=True)
class Alibi:
    """Adds gain * slope * (key position - query position) to a head's scores."""

    slopes: tuple[float, ...]
    gain: float = 1.0
    # Adds gain * bf16(bf16(slope) * bf16(key position)) instead, as some models were trained.
    bfloat16: bool = False

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        if self.bfloat16:
            return [body.dialect.rounded_alibi(b, self, body["key_positions"])]
        slopes = b.floats(np.reshape(self.slopes, (-1, 1, 1)) * self.gain)
        return [b.op("Mul", b.to_float(_distance(body)), slopes)]


@dataclass(frozen=True)
class Attention(Op):
    """Writes k and v to the layer's cache, then attends causally. Scores: scale, cap, ALiBi."""

    needs_every_row = True

    q: Value
    k: Value
    v: Value
    layer: int
    heads: int  # head h reads KV head h // (heads // kv_heads)
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None
    alibi: Alibi | None = None

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        caches, heads = claims.info.kv, (self.heads, self.kv_heads, self.kv_heads)
        need(self.layer == claims.layers < len(caches), "is out of order")
        need(caches[self.layer] == KvShape(self.kv_heads, self.head_dim), "does not fit its cache")
        need(self.kv_heads > 0 and self.heads % self.kv_heads == 0, "has uneven groups of heads")
        need(inputs == [count * self.head_dim for count in heads], "does not fit its inputs")
        need(self.window is None or self.window > 0, "has an empty window")
        need(self.soft_cap is None or self.soft_cap > 0, "has a cap that is not positive")
        need(not self.alibi or len(self.alibi.slopes) == self.heads, "lacks a slope for each head")
        claims.layers += 1
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs, positions = {}, ["position_ids", "key_positions"]
        (inputs["visible"],) = context.shared("VisibleKeys", self.window, positions, self._visible)
        if alibi := self.alibi:
            (inputs["alibi_bias"],) = context.shared("AlibiBias", alibi, positions, alibi.emit)
        if context.form != "cacheless":
            for name in ("past_key", "past_value"):
                inputs[name] = context.values[f"{name}.{self.layer}"]
            inputs |= context.pick("position_ids", "batch_index")
        return inputs

    def _visible(self, body: Body) -> Sequence[ir.Value]:
        """Which keys each query sees: [batch, 1, tokens, context]."""
        b, distance = body.b, _distance(body)
        is_real = b.op("Greater", b.unsqueeze(body["key_positions"], 1, 2), b.ints(-1))
        visible = b.op("And", b.op("Less", distance, b.ints(1)), is_real)
        if self.window is None:
            return [visible]
        return [b.op("And", visible, b.op("Greater", distance, b.ints(-self.window)))]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, given = body.b, body.given
        queries, keys, values = (
            b.transpose(b.reshape(given[name], 0, 0, count, self.head_dim), 0, 2, 1, 3)
            for name, count in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads))
        )
        caches = []
        if "past_key" in given:
            positions, slots = given["position_ids"], given.get("batch_index")
            caches = [
                body.dialect.cache_write(b, given[name], positions, fresh, slots, self.kv_heads)
                for name, fresh in (("past_key", keys), ("past_value", values))
            ]
            keys = body.dialect.cache_read(b, caches[0], positions, slots, is_value=False)
            values = body.dialect.cache_read(b, caches[1], positions, slots, is_value=True)

        def in_groups(x: ir.Value, groups: int) -> ir.Value:
            # The heads that share a KV head become rows of one product, so K and V are not copied.
            return x if self.heads == self.kv_heads else b.reshape(x, 0, groups, -1, 0)

        queries = in_groups(b.scaled(queries, self.scale), self.kv_heads)
        scores = in_groups(b.op("MatMul", queries, b.transpose(keys, 0, 1, 3, 2)), self.heads)
        scores = soft_cap(b, scores, self.soft_cap)
        if self.alibi is not None:
            scores = b.op("Add", scores, given["alibi_bias"])
        scores = b.op("Where", given["visible"], scores, body.dialect.hidden_score)
        shares = in_groups(b.op("Softmax", scores, axis=-1), self.kv_heads)
        mixed = b.transpose(in_groups(b.op("MatMul", shares, values), self.heads), 0, 2, 1, 3)
        return [b.reshape(mixed, 0, 0, self.heads * self.head_dim), *caches]


def _distance(body: Body) -> ir.Value:
    keys = body.b.unsqueeze(body["key_positions"], 1, 2)
    return body.b.op("Sub", keys, body.b.unsqueeze(body["position_ids"], 1, 3))
