"""The ops that carry a state of fixed size from token to token.

`state` indexes the graph's `states`. A state is zero before position 0, and padding leaves it
as it is. In ONNX the real tokens of a row are one run, with padding before or after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qiln.graph.dialect import Body, Context
from qiln.graph.interface import state_name
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.graph.ops.rowwise import activate
from qiln.models.spec import Activation
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

    from qiln.graph.builder import Builder


class Recurrent:
    """What these ops share: how they claim, read and write their state."""

    needs_every_row = True
    state: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def retained(self) -> tuple[str, ...]:
        return (state_name(self.state),)

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs = context.pick("position_ids")
        if context.form == "cacheless":
            return inputs
        return (
            {"past_state": context.values[self.retained[0]]} | inputs | context.pick("batch_index")
        )

    def _claim(self, claims: Claims) -> None:
        states = claims.graph.states
        need(self.state == claims.states < len(states), "is out of order")
        need(min(self.state_shape) > 0, "has an empty state")
        need(states[self.state] == self.state_shape, "does not fit its state")
        claims.states += 1

    def _read(self, body: Body) -> ir.Value:
        """Each row's state before its first token."""
        b, positions, shape = body.b, body["position_ids"], self.state_shape
        if "past_state" not in body.given:
            rows = b.columns(b.op("Shape", positions), 0, 1)
            return b.op("Expand", 0.0, b.op("Concat", rows, b.ints(shape), axis=0))
        past = body["past_state"]
        if "batch_index" in body.given:
            past = b.op("Gather", past, b.reshape(body["batch_index"], -1))
        starts = b.op("ReduceMax", b.to_float(b.op("Equal", positions, b.ints(0))), axes=[1])
        fresh = b.op("Greater", b.reshape(starts, -1, *[1] * len(shape)), 0.0)
        return b.op("Where", fresh, 0.0, past)

    def _write(self, body: Body, state: ir.Value) -> list[ir.Value]:
        if "past_state" not in body.given:
            return []
        if "batch_index" not in body.given:
            return [state]
        return [body.b.op("ScatterND", body["past_state"], body["batch_index"], state)]


@dataclass(frozen=True)
class Convolve(Recurrent, Op):
    """kind(bias + a causal convolution of each column). The last tap meets the current token."""

    x: Value
    weight: Tensor  # [channels, kernel]
    state: int
    bias: Tensor | None = None
    kind: Activation | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The latest inputs, the oldest first."""
        channels, kernel = matrix_shape(self.weight)
        return kernel - 1, channels

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.state_shape[1] == inputs[0], "does not fit its input")
        need_shape(self.bias, inputs[0])
        self._claim(claims)
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, tail = body.b, self.state_shape[0]
        rows = b.op("Concat", self._read(body), body["x"], axis=1)
        is_real = b.op("Greater", body["position_ids"], b.ints(-1))
        real = b.to_int32(is_real)
        padding_before = b.unsqueeze(b.op("ArgMax", real, axis=1), 2)
        real = b.to_int64(real)
        earlier = b.op("CumSum", real, b.ints(1), exclusive=1)

        def runs(starts: ir.Value, length: int) -> ir.Value:
            """From each start, `length` rows of the tail and the real tokens that follow it."""
            at = b.op("Add", b.unsqueeze(starts, 2), b.ints(np.arange(length)))
            at = b.op("Where", b.op("Less", at, b.ints(tail)), at, b.op("Add", at, padding_before))
            return b.op("GatherND", rows, b.unsqueeze(at, 3), batch_dims=1)

        taps = body.dialect.weight(b, self.weight, transposed=True)
        y = b.op("ReduceSum", b.op("Mul", runs(earlier, tail + 1), taps), b.ints([2]), keepdims=0)
        y = y if self.bias is None else b.op("Add", y, body.dialect.weight(b, self.bias))
        y = y if self.kind is None else activate(b, self.kind, y, None)
        latest = runs(b.op("ReduceSum", real, b.ints([1])), tail)
        return [y, *self._write(body, b.reshape(latest, 0, *self.state_shape))]


@dataclass(frozen=True)
class DeltaRule(Recurrent, Op):
    """The gated delta rule. For each token and value head, with q and k of unit length:

    S *= exp(-exp(a_log) * softplus(a + dt_bias))
    S += outer(k, sigmoid(b) * (v - k @ S))
    out = q @ S / sqrt(key_dim)
    """

    q: Value
    k: Value
    v: Value
    a: Value
    b: Value
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    key_heads: int  # value head h reads key head h // (value_heads // key_heads)
    value_heads: int
    key_dim: int
    value_dim: int
    state: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_dim, self.value_dim

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        heads, keys = self.value_heads, self.key_heads * self.key_dim
        need(self.key_heads > 0 and heads % self.key_heads == 0, "has uneven groups of heads")
        need(
            inputs == [keys, keys, heads * self.value_dim, heads, heads], "does not fit its inputs"
        )
        need_shape(self.a_log, heads)
        need_shape(self.dt_bias, heads)
        self._claim(claims)
        return inputs[2]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, heads = body.b, self.value_heads

        def unit(name: str) -> ir.Value:
            x = _for_each_head(body, name, self.key_heads, heads)
            length = b.op("Sqrt", b.op("Add", b.op("ReduceSumSquare", x, axes=[-1]), 1e-6))
            return b.op("Div", x, length)

        def step(
            b: Builder, state: ir.Value, token: Sequence[ir.Value]
        ) -> tuple[ir.Value, ir.Value]:
            q, k, v, beta, decay = token
            state = b.op("Mul", state, decay)
            error = b.op("Mul", b.op("Sub", v, b.op("MatMul", k, state)), beta)
            state = b.op("Add", state, b.op("Mul", b.transpose(k, 0, 1, 3, 2), error))
            return state, b.op("MatMul", q, state)

        q, v = b.scaled(unit("q"), self.key_dim**-0.5), _for_each_head(body, "v", heads, heads)
        beta = b.unsqueeze(b.op("Sigmoid", body["b"]), 3, 4)
        decay = _decay(body, _step_size(body, "a", self.dt_bias), self.a_log)
        state, y = b.scan(self._read(body), [q, unit("k"), v, beta, decay], step)
        return [b.reshape(y, 0, 0, body.width), *self._write(body, state)]


@dataclass(frozen=True)
class Mamba2(Recurrent, Op):
    """The selective state space. For each token and head, with t = softplus(dt + dt_bias):

    S = S * exp(-exp(a_log) * t) + outer(t * x, b)
    out = S @ c + d * x
    """

    x: Value
    b: Value
    c: Value
    dt: Value
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    d: Tensor  # [heads]
    heads: int  # head h reads b and c of group h // (heads // groups)
    head_dim: int
    groups: int
    state_size: int
    state: int
    dt_bounds: tuple[float, float] | None = None  # t is clamped to these

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.head_dim, self.state_size

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        heads, shared = self.heads, self.groups * self.state_size
        need(self.groups > 0 and heads % self.groups == 0, "has uneven groups of heads")
        need(inputs == [heads * self.head_dim, shared, shared, heads], "does not fit its inputs")
        for tensor in (self.a_log, self.dt_bias, self.d):
            need_shape(tensor, heads)
        need(not self.dt_bounds or self.dt_bounds[0] <= self.dt_bounds[1], "has crossed bounds")
        self._claim(claims)
        return inputs[0]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, heads = body.b, self.heads

        def step(
            b: Builder, state: ir.Value, token: Sequence[ir.Value]
        ) -> tuple[ir.Value, ir.Value]:
            x, write, read, decay = token
            state = b.op("Add", b.op("Mul", state, decay), b.op("Mul", x, write))
            return state, b.op("MatMul", state, b.transpose(read, 0, 1, 3, 2))

        size = _step_size(body, "dt", self.dt_bias)
        size = size if self.dt_bounds is None else b.op("Clip", size, *self.dt_bounds)
        x = b.reshape(_for_each_head(body, "x", heads, heads), 0, 0, 0, -1, 1)
        write, read = (_for_each_head(body, name, self.groups, heads) for name in ("b", "c"))
        stepped, decay = b.op("Mul", x, b.unsqueeze(size, 3, 4)), _decay(body, size, self.a_log)
        state, y = b.scan(self._read(body), [stepped, write, read, decay], step)
        skip = b.op("Mul", x, b.reshape(body.dialect.weight(b, self.d), -1, 1, 1))
        return [b.reshape(b.op("Add", y, skip), 0, 0, body.width), *self._write(body, state)]


def _or_zero(body: Body, x: ir.Value) -> ir.Value:
    """Zeros in the rows that are padding."""
    b = body.b
    return b.op("Where", b.unsqueeze(b.op("Less", body["position_ids"], b.ints(0)), 2), 0.0, x)


def _for_each_head(body: Body, name: str, groups: int, heads: int) -> ir.Value:
    """[batch, tokens, heads, 1, size]. Padding is zero, so it adds nothing to a state."""
    b = body.b
    x = b.reshape(_or_zero(body, body[name]), 0, 0, groups, 1, -1)
    owners = np.arange(heads) // (heads // groups)
    return x if groups == heads else b.op("Gather", x, b.ints(owners), axis=2)


def _step_size(body: Body, name: str, bias: Tensor) -> ir.Value:
    return body.b.op("Softplus", body.b.op("Add", body[name], body.dialect.weight(body.b, bias)))


def _decay(body: Body, step_size: ir.Value, a_log: Tensor) -> ir.Value:
    """[batch, tokens, heads, 1, 1]. It is 1 for padding."""
    b = body.b
    rate = b.op("Neg", b.op("Exp", body.dialect.weight(b, a_log)))
    return b.unsqueeze(b.op("Exp", _or_zero(body, b.op("Mul", step_size, rate))), 3, 4)
