"""Attention over a KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qiln.graph.dialect import Body, Context
from qiln.graph.interface import cache_names
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.graph.ops.indexer import in_chosen_groups
from qiln.graph.ops.rowwise import soft_cap
from qiln.graph.settings import Alibi
from qiln.info import KvShape
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Attention(Op):
    """Writes k and v to the layer's cache, then attends. Scores: scale, cap, then biases.

    Without k and v it reads the cache as an earlier op of the same `layer` and window left it.
    """

    needs_every_row = True

    q: Value
    k: Value | None
    v: Value | None
    layer: int  # indexes `GraphInfo.kv`
    heads: int  # head h reads KV head h // (heads // kv_heads)
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    soft_cap: float | None = None
    alibi: Alibi | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    # If False there is no cache, `layer` is unused, and a window means |distance| < window.
    causal: bool = True
    relative_bias: Tensor | None = None  # [heads, 2R + 1], at R + clamp(key - query, -R, R)
    two_way_spans: bool = False  # a causal query sees the keys up to its `visible_until`
    within_segments: bool = False  # a query sees only the keys that share its `segment_ids`
    # From ChooseGroups. A query sees only these groups of positions, and the unfinished one.
    chosen: Value | None = None
    group: int | None = None

    @property
    def retained(self) -> tuple[str, ...]:
        writes = self.causal and self.k is not None
        return cache_names(self.layer) if writes else ()

    @property
    def by_distance(self) -> bool:
        return bool(self.causal or self.window or self.alibi or self.relative_bias)

    @property
    def is_plain(self) -> bool:
        """Whether it is just a softmax of scaled products, over all the keys of a segment."""
        return not (self.by_distance or self.soft_cap or self.sinks)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        heads = (self.heads,) if self.k is None else (self.heads, self.kv_heads, self.kv_heads)
        need((self.k is None) == (self.v is None), "has only one of keys and values")
        need(self.window is None or self.window > 0, "has an empty window")
        if self.causal:
            self._claim_cache(claims)
        else:
            need(self.k is not None and claims.graph.whole_inputs, "needs the whole input")
        if self.two_way_spans:
            need(self.causal and claims.reads("visible_until"), "cannot tell where spans end")
        if self.within_segments:
            need(not self.by_distance, "has segments, which know no order or distance")
            need(claims.reads("segment_ids"), "cannot tell the segments apart")
        need(self.kv_heads > 0 and self.heads % self.kv_heads == 0, "has uneven groups of heads")
        need((self.chosen is None) == (self.group is None), "has only one of chosen and group")
        if self.group is not None:
            need(self.group > 0 and self.causal and not self.soft_cap, "cannot choose groups")
            inputs = inputs[:-1]
        need(inputs == [count * self.head_dim for count in heads], "does not fit its inputs")
        need(self.soft_cap is None or self.soft_cap > 0, "has a cap that is not positive")
        need(not self.alibi or len(self.alibi.slopes) == self.heads, "lacks a slope for each head")
        need_shape(self.sinks, self.heads)
        if self.relative_bias is not None:
            rows, columns = matrix_shape(self.relative_bias)
            need(rows == self.heads and columns % 2, "has a relative bias that does not fit")
        return inputs[0]

    def _claim_cache(self, claims: Claims) -> None:
        caches, windows = claims.graph.kv, claims.windows
        if claims.graph.borrows_kv:
            need(self.k is None, "writes a cache that the graph only borrows")
            if self.layer == len(windows) < len(caches):
                windows.append(self.window)
        if self.k is None:
            need(0 <= self.layer < len(windows), "reads a cache that nothing has written")
            need(windows[self.layer] == self.window, "has another window than its cache")
        else:
            need(self.layer == len(windows) < len(caches), "is out of order")
            windows.append(self.window)
        shape = KvShape(self.kv_heads, self.head_dim, self.window)
        need(caches[self.layer] == shape, "does not fit its cache")

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs, positions = {}, ["position_ids", "key_positions"]
        reach = self.window, self.causal, self.two_way_spans, self.within_segments
        inputs["visible"] = visible_keys(context, *reach)
        if self.chosen is not None:
            inputs |= context.pick(*positions)
        if alibi := self.alibi:
            (inputs["alibi_bias"],) = context.shared(
                "AlibiBias", alibi, positions, partial(_alibi_bias, alibi)
            )
        if self.relative_bias is not None:
            (inputs["distance"],) = context.shared(
                "Distance", None, positions, lambda body: [_distance(body)]
            )
        if not self.causal:
            return inputs
        if f"past_key.{self.layer}" in context.values:
            for name in ("past_key", "past_value"):
                inputs[name] = context.values[f"{name}.{self.layer}"]
            return inputs | context.pick("position_ids", "batch_index")
        for name, own in (("keys", self.k), ("values", self.v)):
            kept = f"{name}.{self.layer}"  # for the layers that share them
            if own is None:
                (inputs[name],) = context.shared("SharedKv", kept, [kept], _copy)
            else:
                context.values[kept] = context.values[own]
        return inputs

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, given = body.b, body.given

        def by_head(name: str, count: int = self.kv_heads) -> ir.Value:
            return b.transpose(b.reshape(given[name], 0, 0, count, self.head_dim), 0, 2, 1, 3)

        queries, written = by_head("q", self.heads), []
        if "past_key" in given:
            positions, slots = given["position_ids"], given.get("batch_index")
            caches = [given["past_key"], given["past_value"]]
            if self.k is not None:
                caches = written = [
                    body.dialect.cache_write(b, past, positions, fresh, slots, self.kv_heads)
                    for past, fresh in zip(caches, (by_head("k"), by_head("v")), strict=True)
                ]
            keys = body.dialect.cache_read(b, caches[0], positions, slots, is_value=False)
            values = body.dialect.cache_read(b, caches[1], positions, slots, is_value=True)
        else:
            keys, values = map(by_head, ("keys", "values") if self.k is None else ("k", "v"))

        def in_groups(x: ir.Value, groups: int) -> ir.Value:
            # The heads that share a KV head become rows of one product, so K and V are not copied.
            return x if self.heads == self.kv_heads else b.reshape(x, 0, groups, -1, 0)

        queries = in_groups(b.scaled(queries, self.scale), self.kv_heads)
        scores = in_groups(b.op("MatMul", queries, b.transpose(keys, 0, 1, 3, 2)), self.heads)
        scores = soft_cap(b, scores, self.soft_cap)
        if self.alibi is not None:
            scores = b.op("Add", scores, given["alibi_bias"])
        if self.relative_bias is not None:
            scores = b.op("Add", scores, _relative_bias(body, self.relative_bias))
        visible = given["visible"]
        if self.group is not None:
            visible = b.op("And", visible, in_chosen_groups(body, self.group))
        scores = b.op("Where", visible, scores, body.dialect.hidden_score)
        shares = in_groups(self._softmax(body, scores), self.kv_heads)
        mixed = b.transpose(in_groups(b.op("MatMul", shares, values), self.heads), 0, 2, 1, 3)
        return [b.reshape(mixed, 0, 0, self.heads * self.head_dim), *written]

    def _softmax(self, body: Body, scores: ir.Value) -> ir.Value:
        b = body.b
        if self.sinks is None:
            return b.op("Softmax", scores, axis=-1)
        sinks = b.reshape(body.dialect.weight(b, self.sinks), -1, 1, 1)
        column = b.op("Expand", sinks, b.op("Shape", b.columns(scores, 0, 1)))
        return b.columns(b.op("Softmax", b.op("Concat", scores, column, axis=3), axis=-1), 0, -1)


def visible_keys(
    context: Context,
    window: int | None = None,
    causal: bool = True,
    two_way_spans: bool = False,
    within_segments: bool = False,
) -> ir.Value:
    """Which keys each query sees: [batch, 1, tokens, context]."""

    def emit(body: Body) -> Sequence[ir.Value]:
        b = body.b
        is_real = b.op("Greater", b.unsqueeze(body["key_positions"], 1, 2), b.ints(-1))
        if within_segments:
            ids = body["segment_ids"]
            same = b.op("Equal", b.unsqueeze(ids, 1, 2), b.unsqueeze(ids, 1, 3))
            return [b.op("And", same, is_real)]
        ahead = 1 if causal else window
        if ahead is None:  # one row serves every query
            return [is_real]
        distance = _distance(body)
        beyond = _distance(body, "visible_until") if two_way_spans else distance
        visible = b.op("And", b.op("Less", beyond, b.ints(ahead)), is_real)
        if window is None:
            return [visible]
        return [b.op("And", visible, b.op("Greater", distance, b.ints(-window)))]

    further = ["segment_ids"] if within_segments else ["visible_until"] if two_way_spans else []
    reach = window, causal, two_way_spans, within_segments
    inputs = ["position_ids", "key_positions", *further]
    return context.shared("VisibleKeys", reach, inputs, emit)[0]


def _copy(body: Body) -> Sequence[ir.Value]:
    """A block op's own output, as an input of a call, would be read back as a field."""
    return [body.b.op("Identity", *body.given.values())]


def _alibi_bias(alibi: Alibi, body: Body) -> Sequence[ir.Value]:
    b = body.b
    if alibi.bfloat16:
        return [body.dialect.rounded_alibi(b, alibi, body["key_positions"])]
    slopes = b.floats(np.reshape(alibi.slopes, (-1, 1, 1)) * alibi.gain)
    return [b.op("Mul", b.to_float(_distance(body)), slopes)]


def _relative_bias(body: Body, table: Tensor) -> ir.Value:
    b, (heads, columns) = body.b, table.shape
    radius = columns // 2
    near = b.op("Max", b.op("Min", body["distance"], b.ints(radius)), b.ints(-radius))
    centres = b.ints([[[head * columns + radius]] for head in range(heads)])
    return b.op("Gather", b.reshape(body.dialect.weight(b, table), -1), b.op("Add", near, centres))


def _distance(body: Body, origin: str = "position_ids") -> ir.Value:
    keys = body.b.unsqueeze(body["key_positions"], 1, 2)
    return body.b.op("Sub", keys, body.b.unsqueeze(body[origin], 1, 3))
