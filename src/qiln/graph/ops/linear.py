"""Matrix products and lookups: the places that an adapter can change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need, need_shape
from qiln.graph.settings import LoraBank
from qiln.info import DRAFT
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Projection:
    """x @ weight.T + bias, plus the row's adapter."""

    site: str
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    lora: LoraBank | None = None

    def width(self, claims: Claims, inputs: int) -> int:
        outputs = matrix_shape(self.weight)[0]
        need_shape(self.weight, outputs, inputs)
        need_shape(self.bias, outputs)
        _claim_site(claims, self, inputs, outputs)
        return outputs

    def emit(self, body: Body, x: ir.Value) -> ir.Value:
        b, dialect = body.b, body.dialect
        y = b.op("MatMul", x, dialect.weight(b, self.weight, transposed=True))
        if self.bias is not None:
            y = b.op("Add", y, dialect.weight(b, self.bias))
        if self.lora is not None:
            down, up, scale = dialect.adapter(b, self.lora, body["lora_ids"])
            y = b.op("Add", y, b.op("Mul", b.op("MatMul", b.op("MatMul", x, down), up), scale))
        return y


@dataclass(frozen=True)
class Linear(Op):
    x: Value
    projection: Projection
    # "head" gives logits; "router" chooses experts or sets gates. Both are sensitive to rounding.
    role: Literal["body", "head", "router"] = "body"

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        return self.projection.width(claims, inputs[0])

    def emit(self, body: Body) -> Sequence[ir.Value]:
        return [self.projection.emit(body, body["x"])]


@dataclass(frozen=True)
class Embed(Op):
    """(table[token] + the row's adapter) * scale."""

    needs_every_row = True

    site: str
    table: Tensor  # [vocab, width]
    scale: float = 1.0
    lora: LoraBank | None = None
    masked_token: int | None = None  # the tokens of `row_mask` are read as this one

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        vocab, width = matrix_shape(self.table)
        need(claims.reads("input_ids"), "is in a graph that takes no tokens")
        need(vocab == claims.info.vocab_size, "does not cover the vocabulary")
        if self.masked_token is not None:
            need(claims.reads("row_mask"), "is in a graph that takes no rows")
            need(0 <= self.masked_token < vocab, "has a token that is not in the table")
        _claim_site(claims, self, vocab, width)
        return width

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("input_ids", *(() if self.masked_token is None else ("row_mask",)))

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, tokens = body.b, body["input_ids"]
        if self.masked_token is not None:
            masked = b.op("Greater", body["row_mask"], b.ints(0))
            tokens = b.op("Where", masked, b.ints(self.masked_token), tokens)
        x = body.dialect.lookup(b, self.table, tokens)
        if self.lora is not None:
            down, up, scale = body.dialect.adapter(b, self.lora, body["lora_ids"])
            low = b.op("GatherND", down, b.unsqueeze(tokens, 2), batch_dims=1)
            x = b.op("Add", x, b.op("Mul", b.op("MatMul", low, up), scale))
        return [b.scaled(x, self.scale)]


def _claim_site(claims: Claims, owner: Projection | Embed, inputs: int, outputs: int) -> None:
    if claims.graph.name == DRAFT:
        return need(owner.lora is None, "has adapters, which a draft head does not take")
    site = claims.free_sites.pop(owner.site, None)
    if site is None:
        raise ValueError(f"has the unknown or repeated site {owner.site!r}")
    sizes = *site.shape, site.embedding
    need(sizes == (outputs, inputs, isinstance(owner, Embed)), "does not fit its site")
    if bank := owner.lora:
        count = len(claims.info.adapters) + 1
        need(len(bank.a.shape) == 3 and len(bank.scales) == count > 1, "has unknown adapters")
        need_shape(bank.a, count, bank.a.shape[1], inputs)
        need_shape(bank.b, count, outputs, bank.a.shape[1])
