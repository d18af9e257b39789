"""From block ops to a step program and packed weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np

from qiln import records
from qiln.graph import ops
from qiln.progress import track
from qiln.runner import Floats
from qiln.targets.cpu import fusion, program
from qiln.targets.cpu.buffers import BufferPlan
from qiln.targets.cpu.machine import allowed_threads
from qiln.targets.cpu.weights_file import WeightsFile
from qiln.tensor import Tensor


def compile_graph(graph: ops.BlockGraph, weights: str, folder: Path) -> None:
    fused = fusion.fuse(graph.ops)
    with (
        open(folder / program.WEIGHTS_FILE, "wb") as file,
        ThreadPoolExecutor(allowed_threads()) as workers,
    ):
        weights_file = WeightsFile(file, workers)
        lowering = _Lowering(graph, BufferPlan(fused), weights, weights_file)
        steps = [lowering.lower(op) for op in track(fused, f"packing {weights}", len(fused))]
        result = lowering.finish(tuple(step for step in steps if step is not None))
        weights_file.flush()
    text = json.dumps(records.to_json(result), separators=(",", ":"))
    (folder / program.PROGRAM_FILE).write_text(text, encoding="utf-8")


def _gain(norm: ops.Norm) -> Floats:
    if norm.weight is None:
        return np.ones(norm.size, np.float32)
    return norm.weight.as_float32() + np.float32(norm.weight_offset)


def _head_gains(graph: ops.BlockGraph, head: ops.Linear) -> Floats | None:
    """A column that the final norm amplifies needs finer weights, and a smaller activation."""
    makers = {op.out: op for op in graph.ops}
    source = makers[head.x]
    while isinstance(source, ops.SelectRows | ops.Adjust):
        source = makers[source.x]
    if not isinstance(source, ops.Norm) or source.size != head.projection.weight.shape[1]:
        return None
    gain = np.abs(_gain(source))
    median = np.median(gain)
    return np.clip(gain / median, 1, 256).astype(np.float32) if median > 0 else None


class _Lowering:
    def __init__(
        self, graph: ops.BlockGraph, buffers: BufferPlan, weights: str, file: WeightsFile
    ) -> None:
        self._graph, self._buffers, self._weights, self._file = graph, buffers, weights, file
        self._heads = {
            op.projection.weight.name: op
            for op in graph.ops
            if isinstance(op, ops.Linear) and op.role == "head"
        }
        self._matrices: list[program.Matrix] = []
        self._matrix_of: dict[tuple[str, str], int] = {}
        self._rotations: dict[program.Rotations, int] = {}
        self._sites: list[str] = []
        self._adapters: list[list[program.BakedLora]] = [[] for _ in graph.info.adapters]

    def finish(self, steps: tuple[program.Op, ...]) -> program.Program:
        return program.Program(
            matrices=tuple(self._matrices),
            buffers=tuple(self._buffers.widths),
            rotations=tuple(self._rotations),
            sites=tuple(self._sites),
            ops=steps,
            logits=self._buffers[self._graph.ops[-1].out],
            adapters=tuple(map(tuple, self._adapters)),
        )

    def lower(self, op: fusion.Fused) -> program.Op | None:
        step: program.Op | None
        if isinstance(op, fusion.KeepRows):
            step = program.SelectRows(tuple(self._buffers[name] for name in op.values))
        elif isinstance(op, fusion.Project):
            branches = tuple(self._branch(op, branch) for branch in op.branches)
            step = program.Project(self._buffers[op.x], branches)
        elif isinstance(op, ops.Embed):
            out = self._buffers.place(op, op.out, op.table.shape[1])
            table = self._matrix(op.table, "embedding")
            step = program.Embed(out, table, self._site(op.site, op.lora), op.scale)
        else:
            first = ops.inputs_of(op)[0]
            out = self._buffers.place(op, op.out, self._buffers.width(first))
            step = self._same_width(op, out, self._buffers[first])
        self._buffers.finish(op)
        return step

    def _same_width(self, op: ops.Op, out: int, x: int) -> program.Op | None:
        buffers = self._buffers
        match op:
            case ops.AddPositions():
                return program.AddPositions(out, x, self._matrix(op.table, "positions"), op.offset)
            case ops.Norm():
                gain = self._file.add_array(_gain(op))
                return program.Norm(out, x, gain, self._vector(op.bias), op.eps, op.kind == "layer")
            case ops.Rope():
                return program.Rope(out, x, self._rotation(op), op.head_dim, op.interleaved)
            case ops.Activate():
                factor = None if op.factor is None else buffers[op.factor]
                return program.Activate(out, x, op.kind, factor)
            case ops.AddResidual():
                return program.AddResidual(out, x, buffers[op.branch], op.scale)
            case ops.Adjust():
                return program.Adjust(out, x, op.scale, op.bounds, op.soft_cap)
            case ops.Attention():
                alibi = op.alibi or ops.Alibi(slopes=())
                inputs = (x, buffers[op.k], buffers[op.v])
                shape = (op.heads, op.kv_heads, op.head_dim)
                scores = (op.scale, op.window, op.soft_cap)
                bias = (alibi.slopes, alibi.gain, alibi.bfloat16)
                return program.Attention(out, *inputs, *shape, *scores, *bias)
            case ops.Experts():
                experts = tuple(
                    program.Expert(*(self._projection(p, "body") for p in (e.gate, e.up, e.down)))
                    for e in op.experts
                )
                routing = (op.top_k, op.kind, op.renormalize)
                return program.Experts(out, x, buffers[op.scores], experts, *routing)
        assert isinstance(op, ops.SelectRows), op
        return None

    def _branch(self, op: fusion.Project, branch: fusion.Branch) -> program.Branch:
        out = self._buffers.place(op, branch.out, branch.first.weight.shape[0])
        first = self._projection(branch.first, op.role)
        second = None if branch.second is None else self._projection(branch.second, op.role)
        return program.Branch(out, first, branch.kind, second)

    def _projection(self, projection: ops.Projection, role: str) -> program.Projection:
        return program.Projection(
            self._matrix(projection.weight, role),
            self._site(projection.site, projection.lora),
            self._vector(projection.bias),
        )

    def _matrix(self, tensor: Tensor, role: str) -> int:
        if role == "embedding" and tensor.name in self._heads:
            role = "head"  # tied weights are stored once
        if (tensor.name, role) not in self._matrix_of:
            self._matrix_of[tensor.name, role] = len(self._matrices)
            self._matrices.append(self._pack(tensor, role))
        return self._matrix_of[tensor.name, role]

    def _pack(self, tensor: Tensor, role: str) -> program.Matrix:
        if self._weights == "exact" or role in ("router", "positions"):
            return self._file.add_matrix(tensor, tensor.dtype)
        if role == "head":
            gains = _head_gains(self._graph, self._heads[tensor.name])
            return self._file.add_matrix(tensor, "int8", gains, terms=2)
        chosen = "int8" if role == "embedding" else cast(program.Format, self._weights)
        return self._file.add_matrix(tensor, chosen)

    def _vector(self, tensor: Tensor | None) -> program.Span | None:
        return None if tensor is None else self._file.add_array(tensor.as_float32())

    def _rotation(self, op: ops.Rope) -> int:
        long = op.long_rotation
        key = program.Rotations(
            program.Rotation(op.rotation.frequencies, op.rotation.scale),
            None if long is None else program.Rotation(long.frequencies, long.scale),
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
