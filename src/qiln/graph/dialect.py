"""The few places where ONNX for one consumer differs from ONNX for another.

This class writes the export. A target with a stricter compiler overrides what it must, and shares
the rest of the op bodies. B is the batch, S the tokens of a row, C the context, H and D the KV
heads and their size. Every body is valid in opsets 13 to 17.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qiln.graph.settings import Alibi, LoraBank, Rotations
from qiln.info import GraphForm
from qiln.tensor import Tensor

if TYPE_CHECKING:
    import onnx_ir as ir

    from qiln.graph.builder import Builder


@dataclass(frozen=True)
class Body:
    """Where an op writes its nodes."""

    b: Builder
    dialect: Dialect
    given: Mapping[str, ir.Value]  # the op's inputs by field ("x", "q", ...), and its implicit ones
    width: int  # of the op's output

    def __getitem__(self, name: str) -> ir.Value:
        return self.given[name]


Emit = Callable[[Body], Sequence["ir.Value"]]


class Context(Protocol):
    """The main graph, as an op sees it when it chooses its implicit inputs."""

    form: GraphForm
    values: dict[str, ir.Value]

    def pick(self, *names: str) -> dict[str, ir.Value]:
        """Those of these values that this form of graph has."""
        return {name: self.values[name] for name in names if name in self.values}

    def shared(
        self, name: str, variant: Hashable, inputs: Sequence[str], emit: Emit
    ) -> Sequence[ir.Value]:
        """Computes something once for all the layers that need the same `variant` of it."""


class Dialect:
    opset = 17
    ir_version = 8
    block_functions = True  # if not, bodies go straight into the main graph
    # Finite, so that a padding row, which sees no key at all, makes no NaN to put in the cache.
    hidden_score = -1e30

    def literal(self, values: NDArray[Any]) -> NDArray[Any]:
        """Sees every constant that is not a weight."""
        return values

    def weight(self, b: Builder, tensor: Tensor, transposed: bool = False) -> ir.Value:
        """The tensor as float32. Without block functions, `b.stored` takes new tensors too."""
        value = b.stored(tensor)
        if tensor.dtype != "float32":
            value = b.to_float(value)
        return b.transpose(value, 1, 0) if transposed else value

    def lookup(self, b: Builder, table: Tensor, rows: ir.Value) -> ir.Value:
        return b.op("Gather", self.weight(b, table), rows)

    def rms_norm(self, b: Builder, x: ir.Value, gain: ir.Value, eps: float) -> ir.Value:
        mean_square = b.op("ReduceMean", b.op("Pow", x, 2.0), axes=[-1])
        return b.op("Mul", b.op("Div", x, b.op("Sqrt", b.op("Add", mean_square, eps))), gain)

    def cos_sin(
        self, b: Builder, op: Rotations, positions: ir.Value, context: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Both [B, S, pairs], with the rotation's scale applied. `context` is the scalar C."""
        frequencies, scale = b.floats(op.rotation.frequencies), b.floats(op.rotation.scale)
        if (long := op.long_rotation) is not None:
            is_long = b.op("Greater", context, b.ints(op.long_beyond))
            frequencies = b.op("Where", is_long, b.floats(long.frequencies), frequencies)
            scale = b.op("Where", is_long, b.floats(long.scale), scale)
        angles = b.op("Mul", b.unsqueeze(b.to_float(positions), 2), frequencies)
        return b.op("Mul", b.op("Cos", angles), scale), b.op("Mul", b.op("Sin", angles), scale)

    def rounded_alibi(self, b: Builder, alibi: Alibi, keys: ir.Value) -> ir.Value:
        """The bias of `Alibi.bfloat16`, [B or 1, heads, 1, C], for the positions [B or 1, C]."""

        def rounded(x: ir.Value) -> ir.Value:
            # Veltkamp's splitting: unlike a pair of Casts, no optimiser takes it out.
            spread = b.op("Mul", x, 2.0**16 + 1)
            return b.op("Sub", spread, b.op("Sub", spread, x))

        slopes = rounded(b.floats(np.reshape(alibi.slopes, (-1, 1, 1))))
        bias = b.op("Mul", slopes, rounded(b.to_float(b.unsqueeze(keys, 1, 2))))
        return b.scaled(rounded(bias), alibi.gain)

    def cache_write(
        self,
        b: Builder,
        cache: ir.Value,
        positions: ir.Value,
        updates: ir.Value,
        slots: ir.Value | None,
        heads: int,
    ) -> ir.Value:
        """Puts `updates`, [B, H, S, D], at `positions`. Padding, at -1, lands in the last row."""
        if slots is None:
            slots = b.unsqueeze(b.count_to(b.size(positions, 0)), 1)
        slot_part = b.op("Mul", b.unsqueeze(slots, 2, 3), b.ints([1, 0, 0]))
        head_part = b.ints([[[0, head, 0]] for head in range(heads)])
        position_part = b.op("Mul", b.unsqueeze(positions, 1, 3), b.ints([0, 0, 1]))
        indices = b.op("Add", b.op("Add", slot_part, head_part), position_part)
        return b.op("ScatterND", cache, indices, updates)

    def cache_read(
        self,
        b: Builder,
        cache: ir.Value,
        positions: ir.Value,
        slots: ir.Value | None,
        is_value: bool,
    ) -> ir.Value:
        """Each row's cache, [B, H, C, D]."""
        return cache if slots is None else b.op("Gather", cache, b.reshape(slots, -1))

    def adapter(
        self, b: Builder, bank: LoraBank, lora_ids: ir.Value
    ) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Each row's A [B, inputs, rank], B [B, rank, outputs] and scale [B, 1, 1]."""
        ids = b.reshape(lora_ids, -1)
        down, up = (b.transpose(self.lookup(b, each, ids), 0, 2, 1) for each in (bank.a, bank.b))
        return down, up, b.op("Gather", b.floats(np.reshape(bank.scales, (-1, 1, 1))), ids)
