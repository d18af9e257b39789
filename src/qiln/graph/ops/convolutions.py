"""Convolutions over a whole input, such as those that turn sound into rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, need, need_shape
from qiln.graph.ops.rowwise import activate
from qiln.models.spec import Activation
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Convolution:
    """kind(norm(convolution + bias)). The bins have the same stride, and are padded evenly."""

    weight: Tensor  # [channels, input channels of a group, taps over time, taps over bins]
    bias: Tensor | None = None
    stride: int = 1
    before: int = 0  # steps of zeros
    after: int = 0
    gain: Tensor | None = None  # with `shift`, of a layer norm over the channels
    shift: Tensor | None = None
    over_time: bool = False  # the norm is of each channel over the whole input instead
    eps: float = 1e-5
    kind: Activation | None = None

    @property
    def anchor(self) -> int:
        """Step n of the output is present if step n * stride + anchor of the input is."""
        return self.weight.shape[2] - 1 - self.before - self.after

    def check(self, channels: int) -> None:
        need(len(self.weight.shape) == 4, "has a kernel without four axes")
        outputs, inputs, _, bin_taps = self.weight.shape
        need(channels % inputs == 0 and outputs % (channels // inputs) == 0, "has uneven groups")
        need(min(self.before, self.after, self.anchor) >= 0 and bin_taps % 2, "pads too much")
        need(self.stride > 0 and self.eps > 0, "has a stride or an epsilon that is not positive")
        need((self.gain is None) == (self.shift is None), "has half of a norm")
        need(self.gain or not self.over_time, "lacks the gain of its norm")
        for vector in (self.bias, self.gain, self.shift):
            need_shape(vector, outputs)

    def emit(self, body: Body, x: ir.Value, present: ir.Value, channels: int) -> ir.Value:
        """x is [batch, channels, steps, bins], and `present` is [batch, 1, output's steps, 1]."""
        b, dialect, (_, inputs, *kernel) = body.b, body.dialect, self.weight.shape
        x = b.op(
            "Conv",
            x,
            *(dialect.weight(b, each) for each in (self.weight, self.bias) if each),
            group=channels // inputs,
            kernel_shape=kernel,
            strides=[self.stride] * 2,
            pads=[self.before, kernel[1] // 2, self.after, kernel[1] // 2],
        )

        def mean(values: ir.Value) -> ir.Value:
            if not self.over_time:
                return b.op("ReduceMean", values, axes=[1])
            share = b.op("Max", b.op("ReduceMean", present, axes=[2, 3]), 2.0**-20)
            return b.op("Div", b.op("ReduceMean", b.op("Mul", values, present), axes=[2, 3]), share)

        if self.gain and self.shift:
            gain, shift = (
                b.reshape(dialect.weight(b, each), -1, 1, 1) for each in (self.gain, self.shift)
            )
            x = b.op("Sub", x, mean(x))
            x = b.op("Div", x, b.op("Sqrt", b.op("Add", mean(b.op("Mul", x, x)), self.eps)))
            x = b.op("Add", b.op("Mul", x, gain), shift)
        return b.op("Mul", x if self.kind is None else activate(b, self.kind, x, None), present)


@dataclass(frozen=True)
class Convolutions(Op):
    """A row holds `steps` steps of a signal, each [channels, bins]. The layers make them one.

    The last `row_padding` steps of a row of several are absent. An absent step is zero, and so is
    each output that is anchored to one, so an input may have any length.

    A kernel that is not padded makes fewer rows than it reads. Then the first `skip` rows leave the
    input, for all later ops, and the results are in the others.
    """

    needs_every_row = True

    x: Value
    layers: tuple[Convolution, ...]
    steps: int = 1
    bins: int = 1
    channels: int = 1
    skip: int = 0

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(claims.graph.whole_inputs, "needs the whole input")
        need(min(self.steps, self.bins, self.channels) > 0, "has an empty signal")
        need(inputs[0] == self.steps * self.channels * self.bins, "does not fit its input")
        need(self.steps == 1 or claims.reads("row_padding"), "cannot tell where its input ends")
        need(self.skip in (0, claims.graph.skip), "skips other rows than the graph declares")
        need(not any(layer.over_time for layer in self.layers[1:]), "has a late norm over time")
        channels, bins, reach = self.channels, self.bins, 0
        for index, layer in enumerate(self.layers):
            layer.check(channels)
            channels, bins = layer.weight.shape[0], (bins - 1) // layer.stride + 1
            reach += layer.anchor * prod(each.stride for each in self.layers[:index])
        need(prod(each.stride for each in self.layers) == self.steps, "makes no step of a row")
        need(reach // self.steps <= self.skip, "makes too few rows")
        return channels * bins

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        inputs = context.pick("position_ids", *(("row_padding",) if self.steps > 1 else ()))
        if self.skip:
            (later,) = context.shared("Skipped", self.out, ["position_ids"], self._skipped)
            context.values |= {"position_ids": later, "key_positions": later}
        return inputs

    def _skipped(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        return [b.op("Max", b.op("Sub", body["position_ids"], b.ints(self.skip)), b.ints(-1))]

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, channels = body.b, self.channels
        present = b.op("Greater", body["position_ids"], b.ints(-1))
        if self.steps > 1:
            from_end = b.ints(np.arange(self.steps, 0, -1))
            real = b.op("Greater", from_end, b.unsqueeze(body["row_padding"], 2))
            present = b.op("And", b.unsqueeze(present, 2), real)
        x = b.transpose(b.reshape(body["x"], 0, -1, channels, self.bins), 0, 2, 1, 3)
        x = b.op("Where", b.reshape(present, 0, 1, -1, 1), x, 0.0)
        present = b.reshape(b.to_float(present), 0, 1, -1, 1)
        for layer in self.layers:
            end = b.unsqueeze(b.size(present, 2), 0)
            every = b.ints([layer.anchor]), end, b.ints([2]), b.ints([layer.stride])
            present = b.op("Slice", present, *every)
            x, channels = layer.emit(body, x, present, channels), layer.weight.shape[0]
        x = b.reshape(b.transpose(x, 0, 2, 1, 3), 0, 0, body.width)
        if self.skip:
            rows = b.unsqueeze(b.size(body["position_ids"], 1), 0)
            x = b.op("Pad", x, b.ints([0, self.skip, 0, 0, 0, 0]))
            x = b.op("Slice", x, b.ints([0]), rows, b.ints([1]))
        return [x]
