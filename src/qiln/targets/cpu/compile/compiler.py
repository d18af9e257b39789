"""From block ops to a step program and packed weights."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec

from qiln import _native
from qiln.graph import ops
from qiln.graph.verify import verify
from qiln.info import ENCODER
from qiln.progress import track
from qiln.targets.cpu import program
from qiln.targets.cpu.compile import fusion
from qiln.targets.cpu.compile.buffers import BufferPlan
from qiln.targets.cpu.compile.convolutions import layer_fields
from qiln.targets.cpu.compile.matrices import Matrices, MatrixSink
from qiln.targets.cpu.compile.weights_file import WeightsFile
from qiln.targets.cpu.machine import allowed_threads
from qiln.tensor import FloatType, Tensor


def compile_model(
    model: ops.BlockModel,
    weights: str,
    folder: Path,
    sink: Callable[[ops.BlockModel, str, WeightsFile], MatrixSink] = Matrices,
) -> None:
    """A program for each graph, over one file of weights."""
    for graph in model.graphs():
        graph.require_ops({"Linear", *_native.op_kinds()}, "cpu")
    with (
        open(folder / program.WEIGHTS_FILE, "wb") as file,
        ThreadPoolExecutor(allowed_threads()) as workers,
    ):
        weights_file = WeightsFile(file, workers)
        matrices = sink(model, weights, weights_file)
        for graph in model.graphs():
            fused = fusion.fuse(graph.ops)
            lowering = _Lowering(graph, BufferPlan(fused), matrices, weights_file)
            tracked = track(fused, f"packing {weights}", len(fused))
            result = lowering.finish(tuple(step for op in tracked for step in lowering.lower(op)))
            name = model.info.file_name(graph.declared, program.PROGRAM_FILE)
            (folder / name).write_bytes(msgspec.json.encode(result))
        weights_file.flush()


class _Lowering:
    def __init__(
        self, graph: ops.BlockGraph, buffers: BufferPlan, sink: MatrixSink, file: WeightsFile
    ) -> None:
        self._buffers, self._sink, self._file = buffers, sink, file
        self._info, self._widths = graph.info, verify(graph)
        self._borrows_kv = graph.declared.borrows_kv
        self._in_chunks = not graph.declared.whole_inputs
        self._gives_states = self._in_chunks and list(graph.declared.outputs) == ["logits"]
        self._matrices: list[program.Fields] = []
        self._numbers: dict[int, int] = {}  # by the identity of a matrix's fields
        self._rotations: dict[program.Rotations, int] = {}
        self._sites: list[str] = []
        self._adapters: list[list[program.BakedLora]] = [[] for _ in graph.info.adapters]
        self._padding_id: int | None = None

    def finish(self, steps: tuple[program.Fields, ...]) -> program.Program:
        return program.Program(
            matrices=tuple(self._matrices),
            buffers=tuple(self._buffers.widths),
            rotations=tuple(self._rotations),
            sites=tuple(self._sites),
            ops=steps,
            result=self._buffers.result,
            adapters=tuple(map(tuple, self._adapters)),
            padding_id=self._padding_id,
        )

    def lower(self, op: fusion.Fused) -> Iterator[program.Fields]:
        buffers = self._buffers
        if isinstance(op, fusion.KeepRows):
            kept = [buffers[name] for name in op.values]
            yield {"is": "SelectRows", "buffers": kept, "first": op.first or None}
        elif isinstance(op, fusion.Project):
            if self._gives_states and op.branches[0].first.role == "head":
                yield {"is": "GiveStates", "x": buffers[op.x]}
            branches = [self._branch(op, branch) for branch in op.branches]
            yield {"is": "Project", "x": buffers[op.x], "branches": branches}
        elif isinstance(op, ops.SideOutput):
            yield {"is": "SideOutput", "x": buffers[op.x]}
        elif isinstance(op, ops.GiveKv):
            yield {"is": "GiveKv", **self._fields(op), "out": None}
        else:
            width = self._widths.get(op.out) or self._widths[op.inputs[0]]  # fusion may add a copy
            out = buffers.place(op, op.out, width)
            if not fusion.only_renames(op):
                yield {"is": type(op).__name__, **self._fields(op), "out": out}
        buffers.finish(op)

    def _fields(self, op: ops.Op) -> program.Fields:
        """Every field goes to the native op under its own name, but for those worked out here."""
        rest = {field.name: getattr(op, field.name) for field in fields(op)}
        rest |= {name: self._buffers[rest[name]] for name in op.operands() if rest[name]}
        replaced: tuple[str, ...] = ()
        match op:
            case ops.Embed():
                rest["matrix"] = self._matrix(op.table, "embedding")
                rest["site"], replaced = self._site(op.site, op.lora), ("table", "lora")
            case ops.EmbedNgrams():
                rest["shards"] = [self._matrix(each.table, "embedding") for each in op.shards]
            case ops.AddPositions(padding_id=int()):
                self._padding_id = op.padding_id
                rest |= {"is": "AddTableRows", "matrix": self._matrix(op.table, "positions")}
                rest["taps"], replaced = 1, ("table", "offset", "padding_id")
            case ops.AddPositions() | ops.AddTableRows():
                rest["matrix"] = self._matrix(op.table, "positions")
                replaced = "table", "padding_id"
            case ops.TakeRows(x=None):
                rest["in_chunks"] = self._in_chunks or None
            case ops.Norm():
                rest = {"gain": self._file.add_array(op.gain()), **rest}
                rest["centered"], rest["site"] = op.kind == "layer", self._site(op.out, None)
                replaced = "kind", "size", "weight", "weight_offset"
            case ops.Rope():
                rest["rotation"], replaced = (
                    self._rotation(op),
                    ("long_rotation", "long_beyond", "axes", "shift"),
                )
            case ops.CrossAttention(aligned=tuple()):
                rest["source_length"] = self._info.graph(ENCODER).length
            case ops.Convolutions():
                rest["layers"] = [
                    {name: self._value(value, role) for name, value in layer.items()}
                    for layer, role in layer_fields(op)
                ]
                replaced = ("channels",)
            case ops.RelativeAttention():
                rest["table"] = self._matrix(op.table, "positions")
            case ops.Attention():
                rest |= {f"alibi_{k}": v for k, v in (vars(op.alibi) if op.alibi else {}).items()}
                replaced = ("alibi",) if op.k is None else ("alibi", "layer")
                if self._borrows_kv:
                    rest["borrowed"] = True
                if op.is_plain and self._has_rounded_weights():
                    rest["in_shorts"] = True
        return {name: self._value(value) for name, value in rest.items() if name not in replaced}

    def _has_rounded_weights(self) -> bool:
        """So far. A stand-in for a matrix has no format."""
        return any(m.get("format") not in (None, *get_args(FloatType)) for m in self._matrices)

    def _value(self, value: Any, role: str = "body") -> Any:
        if isinstance(value, Tensor):
            return self._file.add_array(value.as_float32())
        if isinstance(value, ops.Projection):
            matrix, site = (
                self._matrix(value.weight, role),
                self._site(value.site, value.lora),
            )
            return {"matrix": matrix, "site": site, "bias": self._value(value.bias)}
        if is_dataclass(value):
            return {name: self._value(each) for name, each in vars(value).items()}
        return [self._value(each, role) for each in value] if isinstance(value, tuple) else value

    def _matrix(self, tensor: Tensor, role: str) -> int:
        fields = self._sink.pack(tensor, role)
        if id(fields) not in self._numbers:
            self._numbers[id(fields)] = len(self._matrices)
            self._matrices.append(fields)
        return self._numbers[id(fields)]

    def _branch(self, op: fusion.Project, branch: fusion.Branch) -> program.Fields:
        out = self._buffers.place(op, branch.out, self._widths[branch.out])
        first, second = (
            each and self._value(each.projection, each.role)
            for each in (branch.first, branch.second)
        )
        return {"out": out, "first": first, "kind": branch.kind, "second": second}

    def _rotation(self, op: ops.Rope) -> int:
        long = op.long_rotation
        key = program.Rotations(
            program.Rotation(op.rotation.frequencies, op.rotation.scale, op.axes, op.shift),
            None
            if long is None
            else program.Rotation(long.frequencies, long.scale, op.axes, op.shift),
            op.long_beyond,
        )
        return self._rotations.setdefault(key, len(self._rotations))

    def _site(self, name: str, bank: ops.LoraBank | None) -> int:
        site = len(self._sites)
        self._sites.append(name)
        if bank is not None:
            dtype = bank.a.dtype if bank.a.dtype == bank.b.dtype else "float32"
            a, b = (t.read() if t.dtype == dtype else t.as_float32() for t in (bank.a, bank.b))
            for row, loras in enumerate(self._adapters, start=1):
                if bank.scales[row] and b[row].any():
                    spans = self._file.add_array(a[row]), self._file.add_array(b[row])
                    rank = bank.a.shape[1]
                    loras.append(program.BakedLora(site, rank, bank.scales[row], dtype, *spans))
        return site
