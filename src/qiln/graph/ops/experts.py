"""A mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from qiln.graph.dialect import Body
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.graph.ops.linear import Projection
from qiln.graph.ops.rowwise import activate
from qiln.models.spec import Activation
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

    from qiln.graph.builder import Builder


@dataclass(frozen=True)
class Expert:
    gate: Projection | None  # without one, the expert is down(kind(up(x)))
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Clamp:
    """Hidden values are g * sigmoid(slope * g) * (u + 1): gate g <= limit, and up |u| <= limit."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Experts(Op):
    """Sums down(kind(gate(x)) * up(x)) over the top_k experts, each times its share."""

    x: Value
    scores: Value
    experts: tuple[Expert, ...]
    top_k: int
    kind: Activation
    renormalize: bool  # the chosen shares are divided by their sum + renormalize_eps
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # turns scores into shares
    selection_bias: Tensor | None = None  # [experts]: added to the shares, only to choose
    # Experts form equal runs. Only the `top_groups` runs whose `group_best` best add up highest
    # can win.
    groups: int = 1
    top_groups: int = 1
    renormalize_eps: float = 0.0
    scale: float = 1.0  # of every share, after renormalising
    expert_scales: Tensor | None = None  # [experts]: likewise, of each one's share
    clamp: Clamp | None = None  # takes the place of `kind`
    group_best: int = 2

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        width, scores = inputs
        need(0 < self.top_k <= len(self.experts) == scores, "does not fit its router")
        need_shape(self.selection_bias, scores)
        need_shape(self.expert_scales, scores)
        need(0 < self.top_groups <= self.groups and scores % self.groups == 0, "has uneven groups")
        size = scores // self.groups
        need(self.group_best in (1, 2), "judges a group by too many experts")
        need(self.groups == 1 or size >= self.group_best, "has groups of one")
        need(self.top_k <= self.top_groups * size, "has too few experts to choose from")
        need(self.renormalize_eps >= 0, "has a negative epsilon")
        gated = self.experts[0].gate is not None
        need(not self.clamp or (gated and self.clamp.limit > 0), "has a clamp that does not fit")
        inner = matrix_shape(self.experts[0].up.weight)[0]
        for expert in self.experts:
            need((expert.gate is not None) == gated, "has experts with and without gates")
            gate = expert.gate.width(claims, width) if expert.gate else inner
            up = expert.up.width(claims, width)
            down = expert.down.width(claims, inner)
            need((gate, up, down) == (inner, inner, width), "has experts of different sizes")
        return width

    def emit(self, body: Body) -> Sequence[ir.Value]:
        """With fixed shapes every expert runs on every row; those not chosen count for nothing."""
        b, shares = body.b, self._shares(body)
        total = None
        for index, expert in enumerate(self.experts):
            share = b.columns(shares, index, index + 1)
            y = expert.down.emit(body, self._hidden(body, expert))
            # Where, since a product would let an unchosen expert's overflow through as NaN.
            y = b.op("Where", b.op("Greater", b.op("Abs", share), 0.0), b.op("Mul", y, share), 0.0)
            total = y if total is None else b.op("Add", total, y)
        assert total is not None
        return [total]

    def _hidden(self, body: Body, expert: Expert) -> ir.Value:
        b, x = body.b, body["x"]
        if expert.gate is None:
            return activate(b, self.kind, expert.up.emit(body, x), None)
        gate, up = expert.gate.emit(body, x), expert.up.emit(body, x)
        if self.clamp is None:
            return activate(b, self.kind, gate, up)
        limit = self.clamp.limit
        gate, up = b.op("Min", gate, limit), b.op("Add", b.op("Clip", up, -limit, limit), 1.0)
        return b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", b.scaled(gate, self.clamp.slope))), up)

    def _shares(self, body: Body) -> ir.Value:
        """[batch, tokens, experts], with zeros for those not chosen."""
        b, scores, count = body.b, body["scores"], len(self.experts)
        softmax = self.scoring == "softmax"
        merits = shares = b.op("Softmax", scores, axis=-1) if softmax else b.op("Sigmoid", scores)
        if self.selection_bias is not None:
            merits = b.op("Add", merits, body.dialect.weight(b, self.selection_bias))
        if self.top_groups < self.groups:
            grouped = b.reshape(merits, 0, 0, self.groups, -1)
            worth = b.op(
                "ReduceSum", _top(b, grouped, self.group_best)[0], b.ints([-1]), keepdims=0
            )
            allowed = b.unsqueeze(_marks(b, worth, self.top_groups, self.groups), 3)
            grouped = b.op("Where", b.op("Greater", allowed, 0.0), grouped, -1e4)
            merits = b.reshape(grouped, 0, 0, count)
        shares = b.op("Mul", shares, _marks(b, merits, self.top_k, count))
        if self.renormalize:
            total = b.op("ReduceSum", shares, b.ints([-1]))
            total = b.op("Add", total, self.renormalize_eps) if self.renormalize_eps else total
            shares = b.op("Div", shares, total)
        if self.expert_scales is not None:
            shares = b.op("Mul", shares, body.dialect.weight(b, self.expert_scales))
        return b.scaled(shares, self.scale)


def _top(b: Builder, x: ir.Value, k: int) -> Sequence[ir.Value]:
    return b.node("TopK", [x, b.ints([k])], {"axis": -1}, outputs=2)


def _marks(b: Builder, x: ir.Value, k: int, count: int) -> ir.Value:
    """Ones at the k largest of each row's `count` values, and zeros elsewhere."""
    marks = b.op("Equal", b.unsqueeze(_top(b, x, k)[1], 3), b.ints(np.arange(count)))
    return b.op("ReduceSum", b.to_float(marks), b.ints([2]), keepdims=0)
