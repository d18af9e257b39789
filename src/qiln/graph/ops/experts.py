"""A mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qiln.graph.dialect import Body
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need
from qiln.graph.ops.linear import Projection
from qiln.graph.ops.rowwise import activate
from qiln.models.spec import Activation


@dataclass(frozen=True)
class Expert:
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Experts(Op):
    """Sums down(kind(gate(x)) * up(x)) over the top_k experts, weighted by softmax(scores)."""

    x: Value
    scores: Value
    experts: tuple[Expert, ...]
    top_k: int
    kind: Activation
    renormalize: bool  # the chosen weights are scaled to sum to 1

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        width, scores = inputs
        need(0 < self.top_k <= len(self.experts) == scores, "does not fit its router")
        inner = matrix_shape(self.experts[0].gate.weight)[0]
        for expert in self.experts:
            gate, up = expert.gate.width(claims, width), expert.up.width(claims, width)
            down = expert.down.width(claims, inner)
            need((gate, up, down) == (inner, inner, width), "has experts of different sizes")
        return width

    def emit(self, body: Body) -> Sequence[ir.Value]:
        """With fixed shapes every expert runs on every row; those not chosen count for nothing."""
        b, x = body.b, body["x"]
        every = b.op("Softmax", body["scores"], axis=-1)
        shares, chosen = b.node("TopK", [every, b.ints([self.top_k])], {"axis": -1}, outputs=2)
        if self.renormalize:
            shares = b.op("Div", shares, b.op("ReduceSum", shares, b.ints([-1])))
        marks = b.op("Equal", b.unsqueeze(chosen, 3), b.ints(np.arange(len(self.experts))))
        spread = b.op("Mul", b.to_float(marks), b.unsqueeze(shares, 3))
        shares = b.op("ReduceSum", spread, b.ints([2]), keepdims=0)
        total = None
        for index, expert in enumerate(self.experts):
            gate, up = expert.gate.emit(body, x), expert.up.emit(body, x)
            share = b.columns(shares, index, index + 1)
            y = expert.down.emit(body, activate(b, self.kind, gate, up))
            # Where, since a product would let an unchosen expert's overflow through as NaN.
            y = b.op("Where", b.op("Greater", share, 0.0), b.op("Mul", y, share), 0.0)
            total = y if total is None else b.op("Add", total, y)
        assert total is not None
        return [total]
