"""Rotary positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qiln.graph.dialect import Body, Context
from qiln.graph.ops.base import Claims, Op, Value, need
from qiln.graph.settings import Rotation, Rotations

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Rope(Op):
    """Rotates the first 2 * len(frequencies) columns of each head."""

    needs_every_row = works_in_place = True

    x: Value
    head_dim: int
    rotation: Rotation
    interleaved: bool = False  # pairs are (0, 1), (2, 3), ...; else (i, i + len(frequencies))
    long_rotation: Rotation | None = None  # used instead when ctx_len > long_beyond
    long_beyond: int = 0
    axes: tuple[int, ...] | None = None  # by frequency: which of a token's positions it turns by
    runs: int = 1  # a head is so many equal runs, each with its own pairs and frequencies
    shift: int = 0  # added to each position

    @property
    def rotations(self) -> Rotations:
        return Rotations(self.rotation, self.long_rotation, self.long_beyond)

    def width(self, claims: Claims, inputs: Sequence[int]) -> int:
        count = claims.graph.rotary_axes if claims.reads("rotary_positions") else 1
        need(max(self.axes or [0]) + 1 == count, "does not turn by the graph's axes")
        pairs, long = len(self.rotation.frequencies), self.long_rotation or self.rotation
        need(0 < 2 * pairs <= self.head_dim and inputs[0] % self.head_dim == 0, "does not fit")
        need(len(long.frequencies) == pairs, "has rotations of different sizes")
        need(not self.axes or (len(self.axes) == pairs and min(self.axes) >= 0), "lacks an axis")
        even = self.runs > 0 and pairs % self.runs == 0 and 2 * pairs == self.head_dim
        need(self.runs == 1 or (even and not self.interleaved), "does not fit its runs")
        return inputs[0]

    def implicit_inputs(self, context: Context) -> dict[str, ir.Value]:
        variant, inputs = (self.rotations, self.axes, self.shift), ["rotary_positions", "context"]
        cos, sin = context.shared("CosSin", variant, inputs, self._cos_sin)
        return {"cos": cos, "sin": sin}

    def _cos_sin(self, body: Body) -> Sequence[ir.Value]:
        b, positions, context = body.b, body["rotary_positions"], body["context"]
        if self.shift:
            positions = b.op("Add", positions, b.ints(self.shift))
        if not self.axes or not max(self.axes):
            return body.dialect.cos_sin(b, self.rotations, positions, context)
        tables: Sequence[ir.Value] = ()
        for axis in sorted(set(self.axes)):
            along = b.op("Gather", positions, b.ints(axis), axis=2)
            own = b.constant(np.equal(self.axes, axis))
            turned = body.dialect.cos_sin(b, self.rotations, along, context)
            pairs = zip(turned, tables, strict=False)
            tables = [b.op("Where", own, new, old) for new, old in pairs] or turned
        return tables

    def emit(self, body: Body) -> Sequence[ir.Value]:
        b, pairs = body.b, len(self.rotation.frequencies)
        heads = b.reshape(body["x"], 0, 0, -1, self.head_dim)
        cos, sin = (b.unsqueeze(body[name], 2) for name in ("cos", "sin"))
        if self.interleaved:
            paired = b.reshape(b.columns(heads, 0, 2 * pairs), 0, 0, 0, pairs, 2)
            first, second = (b.op("Gather", paired, b.ints(side), axis=4) for side in (0, 1))
        elif self.runs > 1:
            runs, half = b.reshape(heads, 0, 0, 0, self.runs, -1), pairs // self.runs
            first, second = b.columns(runs, 0, half), b.columns(runs, half, 2 * half)
            cos, sin = (b.reshape(table, 0, 0, 0, self.runs, -1) for table in (cos, sin))
        else:
            first, second = b.columns(heads, 0, pairs), b.columns(heads, pairs, 2 * pairs)
        pieces = [
            b.op("Sub", b.op("Mul", first, cos), b.op("Mul", second, sin)),
            b.op("Add", b.op("Mul", second, cos), b.op("Mul", first, sin)),
        ]
        if self.runs > 1:
            return [b.reshape(b.op("Concat", *pieces, axis=4), 0, 0, body.width)]
        if self.interleaved:
            paired = b.op("Concat", *(b.unsqueeze(piece, 4) for piece in pieces), axis=4)
            pieces = [b.reshape(paired, 0, 0, 0, 2 * pairs)]
        if 2 * pairs < self.head_dim:
            pieces.append(b.columns(heads, 2 * pairs, self.head_dim))
        return [b.reshape(b.op("Concat", *pieces, axis=3), 0, 0, body.width)]
