"""What each block op means, in standard ONNX ops. Values are [batch, tokens, width]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qiln.graph import ops
from qiln.graph.builder import Builder
from qiln.graph.dialect import Dialect


@dataclass(frozen=True)
class Bodies:
    b: Builder
    dialect: Dialect
    # The values that the op reads, by field ("x", "q", ...), and the implicit ones that it needs.
    given: Mapping[str, ir.Value]

    def emit(self, op: ops.Op, width: int) -> Sequence[ir.Value]:
        """The op's value, which has `width` columns; and after it, attention's new caches."""
        b, given = self.b, self.given
        match op:
            case ops.Embed():
                return [self._embed(op)]
            case ops.AddPositions():
                rows = b.op("Add", given["position_ids"], b.ints(op.offset))
                rows = b.op("Max", rows, b.ints(0))  # padding
                return [b.op("Add", given["x"], self.dialect.lookup(b, op.table, rows))]
            case ops.Norm() if op.size != width:
                heads = b.reshape(given["x"], 0, 0, -1, op.size)
                return [b.reshape(self._norm(op, heads), 0, 0, width)]
            case ops.Norm():
                return [self._norm(op, given["x"])]
            case ops.Linear():
                return [self._project(op.projection, given["x"])]
            case ops.Rope():
                return [self._rope(op, width)]
            case ops.Attention():
                return self._attention(op)
            case ops.Activate():
                return [self._activate(op.kind, given["x"], given.get("factor"))]
            case ops.Experts():
                return [self._experts(op)]
            case ops.AddResidual():
                return [b.op("Add", given["x"], b.scaled(given["branch"], op.scale))]
            case ops.Adjust():
                x = b.op("Mul", given["x"], op.scale)
                x = x if op.bounds is None else b.op("Clip", x, *op.bounds)
                return [self._soft_cap(x, op.soft_cap)]
            case ops.SelectRows():
                return [self._last_row()]

    def visible_keys(self, window: int | None) -> ir.Value:
        """Which keys each query sees: [batch, 1, tokens, context]."""
        b, distance = self.b, self._distance()
        is_real = b.op("Greater", b.unsqueeze(self.given["key_positions"], 1, 2), b.ints(-1))
        visible = b.op("And", b.op("Less", distance, b.ints(1)), is_real)
        if window is None:
            return visible
        return b.op("And", visible, b.op("Greater", distance, b.ints(-window)))

    def alibi_bias(self, alibi: ops.Alibi) -> ir.Value:
        b = self.b
        if alibi.bfloat16:
            return self.dialect.rounded_alibi(b, alibi, self.given["key_positions"])
        slopes = b.floats(np.reshape(alibi.slopes, (-1, 1, 1)) * alibi.gain)
        return b.op("Mul", b.to_float(self._distance()), slopes)

    def positions_from_mask(self) -> ir.Value:
        """Counts the real tokens of each row from 0. Padding gets -1."""
        b, mask = self.b, self.given["attention_mask"]
        return b.op("Sub", b.op("Mul", b.op("CumSum", mask, b.ints(1)), mask), b.ints(1))

    def _distance(self) -> ir.Value:
        b = self.b
        keys = b.unsqueeze(self.given["key_positions"], 1, 2)
        return b.op("Sub", keys, b.unsqueeze(self.given["position_ids"], 1, 3))

    def _embed(self, op: ops.Embed) -> ir.Value:
        b, tokens = self.b, self.given["input_ids"]
        x = self.dialect.lookup(b, op.table, tokens)
        if op.lora is not None:
            down, up, scale = self.dialect.adapter(b, op.lora, self.given["lora_ids"])
            low = b.op("GatherND", down, b.unsqueeze(tokens, 2), batch_dims=1)
            x = b.op("Add", x, b.op("Mul", b.op("MatMul", low, up), scale))
        return b.scaled(x, op.scale)

    def _norm(self, op: ops.Norm, x: ir.Value) -> ir.Value:
        b, dialect = self.b, self.dialect
        gain = b.floats(np.ones(op.size)) if op.weight is None else dialect.weight(b, op.weight)
        if op.weight is not None and op.weight_offset:
            gain = b.op("Add", gain, op.weight_offset)
        if op.kind == "rms":
            x = dialect.rms_norm(b, x, gain, op.eps)
        else:
            centred = b.op("Sub", x, b.op("ReduceMean", x, axes=[-1]))
            x = Dialect.rms_norm(dialect, b, centred, gain, op.eps)  # compilers know this pattern
        return x if op.bias is None else b.op("Add", x, dialect.weight(b, op.bias))

    def _project(self, projection: ops.Projection, x: ir.Value) -> ir.Value:
        b, dialect = self.b, self.dialect
        y = b.op("MatMul", x, dialect.weight(b, projection.weight, transposed=True))
        if projection.bias is not None:
            y = b.op("Add", y, dialect.weight(b, projection.bias))
        if projection.lora is not None:
            down, up, scale = dialect.adapter(b, projection.lora, self.given["lora_ids"])
            y = b.op("Add", y, b.op("Mul", b.op("MatMul", b.op("MatMul", x, down), up), scale))
        return y

    def _rope(self, op: ops.Rope, width: int) -> ir.Value:
        b, pairs = self.b, len(op.rotation.frequencies)
        heads = b.reshape(self.given["x"], 0, 0, -1, op.head_dim)
        cos, sin = (b.unsqueeze(self.given[name], 2) for name in ("cos", "sin"))
        if op.interleaved:
            paired = b.reshape(b.columns(heads, 0, 2 * pairs), 0, 0, 0, pairs, 2)
            first, second = (b.op("Gather", paired, b.ints(side), axis=4) for side in (0, 1))
        else:
            first, second = b.columns(heads, 0, pairs), b.columns(heads, pairs, 2 * pairs)
        pieces = [
            b.op("Sub", b.op("Mul", first, cos), b.op("Mul", second, sin)),
            b.op("Add", b.op("Mul", second, cos), b.op("Mul", first, sin)),
        ]
        if op.interleaved:
            paired = b.op("Concat", *(b.unsqueeze(piece, 4) for piece in pieces), axis=4)
            pieces = [b.reshape(paired, 0, 0, 0, 2 * pairs)]
        if 2 * pairs < op.head_dim:
            pieces.append(b.columns(heads, 2 * pairs, op.head_dim))
        return b.reshape(b.op("Concat", *pieces, axis=3), 0, 0, width)

    def _attention(self, op: ops.Attention) -> list[ir.Value]:
        b, given = self.b, self.given
        queries, keys, values = (
            b.transpose(b.reshape(given[name], 0, 0, count, op.head_dim), 0, 2, 1, 3)
            for name, count in (("q", op.heads), ("k", op.kv_heads), ("v", op.kv_heads))
        )
        caches = []
        if "past_key" in given:
            positions, slots = given["position_ids"], given.get("batch_index")
            caches = [
                self.dialect.cache_write(b, given[name], positions, fresh, slots, op.kv_heads)
                for name, fresh in (("past_key", keys), ("past_value", values))
            ]
            keys = self.dialect.cache_read(b, caches[0], positions, slots, is_value=False)
            values = self.dialect.cache_read(b, caches[1], positions, slots, is_value=True)

        def in_groups(x: ir.Value, groups: int) -> ir.Value:
            # The heads that share a KV head become rows of one product, so K and V are not copied.
            return x if op.heads == op.kv_heads else b.reshape(x, 0, groups, -1, 0)

        queries = in_groups(b.scaled(queries, op.scale), op.kv_heads)
        scores = in_groups(b.op("MatMul", queries, b.transpose(keys, 0, 1, 3, 2)), op.heads)
        scores = self._soft_cap(scores, op.soft_cap)
        if op.alibi is not None:
            scores = b.op("Add", scores, given["alibi_bias"])
        scores = b.op("Where", given["visible"], scores, self.dialect.hidden_score)
        shares = in_groups(b.op("Softmax", scores, axis=-1), op.kv_heads)
        mixed = b.transpose(in_groups(b.op("MatMul", shares, values), op.heads), 0, 2, 1, 3)
        return [b.reshape(mixed, 0, 0, op.heads * op.head_dim), *caches]

    def _soft_cap(self, x: ir.Value, cap: float | None) -> ir.Value:
        b = self.b
        return x if cap is None else b.op("Mul", b.op("Tanh", b.op("Div", x, cap)), cap)

    def _activate(self, kind: ops.ActivationKind, x: ir.Value, factor: ir.Value | None) -> ir.Value:
        b = self.b
        match kind:
            case "relu":
                y = b.op("Relu", x)
            case "relu2":
                y = b.op("Mul", b.op("Relu", x), x)
            case "silu" | "quick_gelu":
                y = b.op("Mul", x, b.op("Sigmoid", b.scaled(x, 1 if kind == "silu" else 1.702)))
            case "gelu" | "gelu_tanh":
                if kind == "gelu":
                    step = b.op("Erf", b.op("Div", x, math.sqrt(2)))
                else:
                    cubic = b.op("Add", x, b.op("Mul", b.op("Pow", x, 3.0), 0.044715))
                    step = b.op("Tanh", b.op("Mul", cubic, math.sqrt(2 / math.pi)))
                y = b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", step, 1.0))
        return y if factor is None else b.op("Mul", y, factor)

    def _experts(self, op: ops.Experts) -> ir.Value:
        """With fixed shapes every expert runs on every row; those not chosen count for nothing."""
        b, x = self.b, self.given["x"]
        every = b.op("Softmax", self.given["scores"], axis=-1)
        shares, chosen = b.node("TopK", [every, b.ints([op.top_k])], {"axis": -1}, outputs=2)
        if op.renormalize:
            shares = b.op("Div", shares, b.op("ReduceSum", shares, b.ints([-1])))
        marks = b.op("Equal", b.unsqueeze(chosen, 3), b.ints(np.arange(len(op.experts))))
        spread = b.op("Mul", b.to_float(marks), b.unsqueeze(shares, 3))
        shares = b.op("ReduceSum", spread, b.ints([2]), keepdims=0)
        total = None
        for index, expert in enumerate(op.experts):
            gate, up = self._project(expert.gate, x), self._project(expert.up, x)
            share = b.columns(shares, index, index + 1)
            y = self._project(expert.down, self._activate(op.kind, gate, up))
            # Where, since a product would let an unchosen expert's overflow through as NaN.
            y = b.op("Where", b.op("Greater", share, 0.0), b.op("Mul", y, share), 0.0)
            total = y if total is None else b.op("Add", total, y)
        assert total is not None
        return total

    def _last_row(self) -> ir.Value:
        b = self.b
        positions = b.op("Cast", self.given["position_ids"], to=int(ir.DataType.INT32))
        last = b.unsqueeze(b.op("ArgMax", positions, axis=1), 2)
        return b.op("GatherND", self.given["x"], last, batch_dims=1)
