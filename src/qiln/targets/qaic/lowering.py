"""Writes a block graph in the form that the vendor's compiler is known to take."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qiln.graph import ops
from qiln.graph.builder import Builder
from qiln.graph.dialect import Body, Dialect
from qiln.graph.interface import output_shape
from qiln.graph.to_onnx import build_model
from qiln.graph.writer import write_external
from qiln.progress import track
from qiln.targets.qaic.custom_ops import CACHE_DOMAIN, NORM_DOMAIN, custom_op, gathers_take_length
from qiln.targets.qaic.headroom import FLOAT16_MAX, with_headroom
from qiln.targets.qaic.refusals import require_static
from qiln.targets.speculative import KEEP
from qiln.tensor import Tensor

SKIP = 2**31 - 1  # an index that the device neither reads nor writes
INLINE_BYTES = 1024
DATA_FILE_BYTES = 10 * 2**30


class CardDialect(Dialect):
    """The card computes in float16, so whatever needs more than that is a table made here."""

    block_functions = False

    def __init__(self, opset: int, ctx_len: int) -> None:
        self.opset, self.ctx_len = opset, ctx_len
        # Real scores reach far below -10000. Compilers before 1.21 are given no infinity.
        self.hidden_score = -math.inf if opset >= 17 else -FLOAT16_MAX
        self.keep = ir.val(KEEP, ir.DataType.INT64, ir.Shape([KEEP, 1]))
        self._tables = 0
        self._cache_indices: tuple[ir.Value, ir.Value] | None = None

    def literal(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype != np.float32:
            return values
        return np.where(values == self.hidden_score, values, _clipped(values))

    def weight(self, b: Builder, tensor: Tensor, transposed: bool = False) -> ir.Value:
        # MXFP6 applies to a MatMul's constant operand, so no Cast or Transpose may come between.
        if transposed:
            return _store(b, f"{tensor.name}.T", tensor.shape[::-1], lambda: tensor.read().T)
        return _store(b, tensor.name, tensor.shape, tensor.read)

    def rms_norm(self, b: Builder, x: ir.Value, gain: ir.Value, eps: float) -> ir.Value:
        return b.op("CustomRMSNorm", x, gain, domain=NORM_DOMAIN, epsilon=float(eps))

    def cos_sin(
        self, b: Builder, op: ops.Rotations, positions: ir.Value, context: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        rotation = op.rotation_for(self.ctx_len)
        angles = np.outer(np.arange(self.ctx_len), rotation.frequencies)
        cos = self._by_position(b, np.cos(angles) * rotation.scale, positions)
        return cos, self._by_position(b, np.sin(angles) * rotation.scale, positions)

    def rounded_alibi(self, b: Builder, alibi: ops.Alibi, keys: ir.Value) -> ir.Value:
        def rounded(values: Any) -> NDArray[np.float32]:
            return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)

        table = rounded(np.outer(rounded(np.arange(self.ctx_len)), rounded(alibi.slopes)))
        return b.unsqueeze(b.transpose(self._by_position(b, table * alibi.gain, keys), 0, 2, 1), 2)

    def _by_position(self, b: Builder, table: NDArray[Any], positions: ir.Value) -> ir.Value:
        self._tables += 1
        return b.op(
            "Gather", _store(b, f"table.{self._tables}", table.shape, lambda: table), positions
        )

    def cache_write(
        self,
        b: Builder,
        cache: ir.Value,
        positions: ir.Value,
        updates: ir.Value,
        slots: ir.Value | None,
        heads: int,
    ) -> ir.Value:
        if slots is None:
            return b.op("CtxScatter", cache, positions, updates, domain=CACHE_DOMAIN)
        positions = b.op("Where", b.op("Less", positions, b.ints(0)), b.ints(SKIP), positions)
        return b.op("CtxScatterCB", cache, slots, positions, updates, domain=CACHE_DOMAIN)

    def cache_read(
        self,
        b: Builder,
        cache: ir.Value,
        positions: ir.Value,
        slots: ir.Value | None,
        is_value: bool,
    ) -> ir.Value:
        if self._cache_indices is None:  # the same for every layer
            every = b.unsqueeze(b.count_to(b.size(cache, 2)), 0, 1)
            unused = b.op("Greater", every, b.unsqueeze(b.op("ReduceMax", positions, axes=[1]), 2))
            self._cache_indices = b.op("Where", unused, b.ints(SKIP), every), b.unsqueeze(unused, 3)
        indices, unused = self._cache_indices
        rows = self._gather(b, cache, slots, indices, self.ctx_len)
        # Skipped rows hold anything. The mask hides such keys, but 0 * NaN is NaN.
        return b.op("Where", unused, 0.0, rows) if is_value else rows

    def adapter(
        self, b: Builder, bank: ops.LoraBank, lora_ids: ir.Value
    ) -> tuple[ir.Value, ir.Value, ir.Value]:
        def pick(name: str, rows: int, columns: int, read: Callable[[], NDArray[Any]]) -> ir.Value:
            shape = (len(bank.scales), 1, rows, columns)
            stored = _store(b, name, shape, lambda: read().swapaxes(1, 2)[:, None])
            every = b.unsqueeze(b.count_to(b.ints(rows)), 0, 1)
            return b.reshape(self._gather(b, stored, lora_ids, every, rows), 0, rows, columns)

        (_, rank, inputs), outputs = bank.a.shape, bank.b.shape[1]
        return (
            pick(bank.a.name, inputs, rank, bank.a.read),
            pick(bank.b.name, rank, outputs, bank.b.read),
            pick(f"{bank.b.name}.scale", 1, 1, lambda: np.reshape(bank.scales, (-1, 1, 1))),
        )

    def _gather(
        self, b: Builder, data: ir.Value, slots: ir.Value | None, indices: ir.Value, count: int
    ) -> ir.Value:
        length = [b.ints(count)] if gathers_take_length(self.opset) else []
        if slots is None:
            return b.op("CtxGather", data, indices, *length, domain=CACHE_DOMAIN)
        return b.op("CtxGatherCB", data, slots, indices, *length, domain=CACHE_DOMAIN)


@dataclass(frozen=True)
class _KeepRows(ops.SelectRows):
    """Keeps n columns that end at a row's highest position, or else its first n."""

    def emit(self, body: Body) -> Sequence[ir.Value]:
        assert isinstance(body.dialect, CardDialect)
        b, count = body.b, body.b.size(body.dialect.keep, 0)
        positions = b.to_int32(body["position_ids"])
        first = b.op("Sub", b.op("ArgMax", positions, axis=1), b.op("Sub", count, b.ints(1)))
        first = b.op("Where", b.op("Less", first, b.ints(0)), b.ints(0), first)
        columns = b.unsqueeze(b.op("Add", first, b.count_to(count)), 2)
        return [b.op("GatherND", body["x"], columns, batch_dims=1)]


def _spare_padding_rows(graph: ir.Graph, dialect: CardDialect) -> None:
    """Padding sees no key. Its scores become 0, as a row of -inf would put NaN in the cache."""
    fills: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node.op_type == "Where"]:
        visible, _, hidden = node.inputs
        assert visible is not None and hidden is not None
        constant = ir.convenience.get_const_tensor(hidden)
        if constant is None or constant.size != 1 or constant.numpy() != -math.inf:
            continue
        if all(user.op_type == "ReduceMax" for user in node.successors()):  # pooling, not scores
            continue
        if visible not in fills:
            b = Builder(lambda tensor: ir.val(tensor.name), dialect.literal)
            b.scope = f"{node.name}_fill"
            sees = b.op("Greater", b.op("ReduceMax", b.to_float(visible), axes=[-1]), 0.0)
            fills[visible] = b.op("Where", sees, hidden, 0.0)
            graph.insert_before(node, b.nodes)
        node.replace_input_with(2, fills[visible])


def _lowered(graph: ops.BlockGraph, dialect: CardDialect, drafts: bool) -> ir.Model:
    graph = with_headroom(graph)
    if drafts:
        kept = (_KeepRows(op.out, op.x) if type(op) is ops.SelectRows else op for op in graph.ops)
        graph = replace(graph, ops=tuple(kept))
    model = build_model(graph, dialect)
    require_static(graph, model.graph)
    _spare_padding_rows(model.graph, dialect)
    # The compiler knows only the symbols of the inputs.
    for output, width in zip(model.graph.outputs, graph.declared.outputs.values(), strict=False):
        output.shape = ir.Shape(output_shape(graph.declared, width, dialect.ctx_len))
    if drafts:
        model.graph.inputs.append(dialect.keep)
        model.graph.outputs[0].shape = ir.Shape(["batch_size", KEEP, graph.info.vocab_size])
    return model


def _clipped(values: NDArray[Any]) -> NDArray[np.float32]:
    copy = np.array(values, np.float32, order="C")
    return np.clip(copy, -FLOAT16_MAX, FLOAT16_MAX, out=copy)


def _store(
    b: Builder, name: str, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]
) -> ir.Value:
    return b.stored(Tensor(name, shape, "float32", lambda: _clipped(read())))


def write_lowered(
    graph: ops.BlockGraph, ctx_len: int, folder: Path, opsets: Collection[int], drafts: bool = False
) -> dict[int, Path]:
    """Writes a model for each opset. They share their data files. `drafts` makes it a target."""
    paths = {opset: folder / f"model_opset{opset}.onnx" for opset in sorted(opsets)}
    with _DataFiles(folder) as data:
        for opset, path in paths.items():
            model = _lowered(graph, CardDialect(opset, ctx_len), drafts)
            for name in sorted({node.op_type for node in model.graph if node.domain}):
                function = custom_op(name, opset)
                model.functions[function.identifier()] = function
            for value in track(list(model.graph.initializers.values()), "Lowering"):
                assert value.const_value is not None
                if value.const_value.nbytes > INLINE_BYTES:
                    value.const_value = data.write(value.const_value)
            path.write_bytes(ir.to_proto(model).SerializeToString())
    return paths


class _DataFiles(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: list[BinaryIO] = []
        self._written: dict[str | None, ir.ExternalTensor] = {}

    def write(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        if tensor.name not in self._written:
            if not self._files or self._files[-1].tell() + tensor.nbytes > DATA_FILE_BYTES:
                path = self._folder / f"model_{len(self._files)}.onnx.data"
                self._files.append(self.enter_context(path.open("wb")))
            self._written[tensor.name] = write_external(tensor, self._files[-1])
        return self._written[tensor.name]
