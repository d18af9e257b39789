"""Embeddings of the latest few tokens, found by their hashes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, matrix_shape, need
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

_HASH_BITS = 63


@dataclass(frozen=True)
class TokenNumber(Op):
    """One column: the token plus 1, so that the zeros of a fresh state stand for no token."""

    needs_every_row = True

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        need(claims.reads("input_ids"), "is in a graph that takes no tokens")
        need(claims.info.vocab_size < 2**24, "cannot hold every token in a float")
        return 1

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        return context.pick("input_ids")

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b = body.b
        return [b.unsqueeze(b.op("Add", b.to_float(body["input_ids"]), 1.0), 2)]


@dataclass(frozen=True)
class Shard:
    table: Tensor  # a run of the whole table's rows


@dataclass(frozen=True)
class EmbedNgrams(Op):
    """Each head's row of the table, side by side: row offset + hash % size.

    x holds the latest TokenNumbers, the newest first. Those from an earlier `separator` back, and
    any before the text, count as `separator`. A hash is the exclusive or of token * multiplier over
    the n newest. The heads are shared out equally, in order, among n = 2, 3, ...
    """

    x: Value
    shards: tuple[Shard, ...]
    separator: int
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]  # by head
    offsets: tuple[int, ...]

    @property
    def heads_each(self) -> int:
        return len(self.sizes) // (len(self.multipliers) - 1)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        shapes, heads = [matrix_shape(each.table) for each in self.shards], len(self.sizes)
        rows, vocab = sum(shape[0] for shape in shapes), claims.info.vocab_size
        need(len({shape[1] for shape in shapes}) == 1, "has shards of different widths")
        need(1 < inputs[0] == len(self.multipliers), "does not fit its input")
        need(0 < heads == len(self.offsets) and heads % (inputs[0] - 1) == 0, "has uneven heads")
        need(0 <= self.separator < vocab, "has a token that is not in the vocabulary")
        need(all(0 < each * (vocab - 1) < 2**_HASH_BITS for each in self.multipliers), "overflows")
        for size, offset in zip(self.sizes, self.offsets, strict=True):
            need(0 <= offset < offset + size <= min(rows, 2**40), "has a head outside its table")
        return heads * shapes[0][1]

    def rows_for(self, tokens: Sequence[int]) -> Iterator[int]:
        """The rows that a text reads."""
        latest = [self.separator] * len(self.multipliers)
        for token in map(int, tokens):
            ended = latest[0] == self.separator
            latest = [token, *([self.separator] * (len(latest) - 1) if ended else latest[:-1])]
            hashed = token * self.multipliers[0]
            for head, (size, offset) in enumerate(zip(self.sizes, self.offsets, strict=True)):
                if head % self.heads_each == 0:
                    back = 1 + head // self.heads_each
                    hashed ^= latest[back] * self.multipliers[back]
                yield offset + hashed % size

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, length, separator = body.b, len(self.multipliers), body.b.ints(self.separator)
        tokens = b.op("Sub", b.to_int64(body["x"]), b.ints(1))
        tokens = b.op("Where", b.op("Less", tokens, b.ints(0)), separator, tokens)
        ends = b.op(
            "Mul", b.to_float(b.op("Equal", tokens, separator)), b.floats(np.arange(length))
        )
        ended = b.op("Greater", b.op("CumSum", ends, b.ints(2)), 0.0)
        products = b.op("Mul", b.op("Where", ended, separator, tokens), b.ints(self.multipliers))
        # This opset has no exclusive or, so hashes are taken apart into bits.
        powers = [2**bit for bit in range(_HASH_BITS)]
        bits = b.op("Mod", b.op("Div", b.unsqueeze(products, 3), b.ints(powers)), b.ints(2))
        bits = b.op("Mod", b.op("CumSum", bits, b.ints(2)), b.ints(2))
        bits = b.op(
            "Gather", bits, b.ints(1 + np.arange(len(self.sizes)) // self.heads_each), axis=2
        )
        worths = b.ints([[power % size for power in powers] for size in self.sizes])
        sums = b.op("ReduceSum", b.op("Mul", bits, worths), b.ints([3]), keepdims=0)
        rows = b.op("Add", b.op("Mod", sums, b.ints(self.sizes)), b.ints(self.offsets))
        table = b.op("Concat", *(body.dialect.weight(b, x.table) for x in self.shards), axis=0)
        return [b.reshape(b.op("Gather", table, rows), 0, 0, body.width)]
