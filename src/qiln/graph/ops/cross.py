"""The ops of encoder-decoders: the encoder gives keys and values, and the decoder reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.graph.dialect import Body, Context
from qiln.graph.interface import cross_names
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.graph.ops.rowwise import last_rows
from qiln.info import ENCODER, KvShape, Output

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class GiveKv(Op):
    """k, then v: the next layer's columns of the output "memory". No op reads its value."""

    needs_every_row = True

    k: Value
    v: Value
    heads: int
    head_dim: int

    @property
    def side_output(self) -> Output:
        return "memory"

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(claims.graph.whole_inputs, "needs the whole input")
        need(inputs == [self.heads * self.head_dim] * 2, "does not fit its inputs")
        claims.cross.append(KvShape(self.heads, self.head_dim))
        claims.give("memory", sum(inputs))
        return sum(inputs)

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [body.b.op("Concat", body["k"], body["v"], axis=2)]


@dataclass(frozen=True)
class CrossAttention(Op):
    """Each query attends to all of its sequence's source."""

    needs_every_row = True

    q: Value
    layer: int  # indexes `GraphInfo.cross`
    heads: int
    head_dim: int
    scale: float
    aligned: tuple[int, ...] | None = None  # these heads' weights go to the output "alignment"

    @property
    def side_output(self) -> Output | None:
        return "alignment" if self.aligned else None

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(self.layer == len(claims.cross), "is out of order")
        need(inputs == [self.heads * self.head_dim], "does not fit its input")
        claims.cross.append(KvShape(self.heads, self.head_dim))
        if self.aligned:
            length = claims.info.graph(ENCODER).length or 0
            need(length and all(0 <= x < self.heads for x in self.aligned), "cannot be aligned")
            claims.give("alignment", len(self.aligned) * length)
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        keys, values = (context.values[name] for name in cross_names(self.layer, context.form))
        given = context.pick("source_length", "position_ids", "batch_index")
        return {"keys": keys, "values": values, **given}

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, keys, values = body.b, body["keys"], body["values"]
        if (slots := body.given.get("batch_index")) is not None:
            keys, values = (b.op("Gather", x, b.reshape(slots, -1)) for x in (keys, values))
        queries = b.reshape(b.scaled(body["q"], self.scale), 0, 0, self.heads, self.head_dim)
        scores = b.op("MatMul", b.transpose(queries, 0, 2, 1, 3), b.transpose(keys, 0, 1, 3, 2))
        lengths = b.unsqueeze(body["source_length"], 2, 3)
        visible = b.op("Less", b.count_to(b.size(keys, 2)), lengths)
        shares = b.op("Softmax", b.op("Where", visible, scores, body.dialect.hidden_score), axis=-1)
        mixed = b.transpose(b.op("MatMul", shares, values), 0, 2, 1, 3)
        outputs = [b.reshape(mixed, 0, 0, body.width)]
        if self.aligned:
            chosen = b.transpose(b.op("Gather", shares, b.ints(self.aligned), axis=1), 0, 2, 1, 3)
            outputs.append(last_rows(b, b.reshape(chosen, 0, 0, -1), body["position_ids"]))
        return outputs


@dataclass(frozen=True)
class Unfold(Op):
    """Puts the previous row's last columns before a row, and the next one's first after it.

    Beyond the input's ends they are zeros. A product with such rows is a convolution.
    """

    needs_every_row = True

    x: Value
    before: int
    after: int

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(claims.graph.whole_inputs, "needs the whole input")
        need(all(0 <= n <= inputs[0] for n in (self.before, self.after)), "reaches too far")
        return self.before + inputs[0] + self.after

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("attention_mask")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, width = body.b, body.width - self.before - self.after
        x = b.op("Mul", body["x"], b.unsqueeze(b.to_float(body["attention_mask"]), 2))
        padded = b.op("Pad", x, b.ints([0, 1, 0, 0, 1, 0]))
        earlier, later = (
            b.op("Slice", padded, b.ints([start]), b.ints([stop]), b.ints([1]))
            for start, stop in ((0, -2), (2, 2**31 - 1))
        )
        joined = b.op("Concat", earlier, x, later, axis=2)
        return [b.columns(joined, width - self.before, 2 * width + self.after)]
