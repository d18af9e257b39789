"""Reads a package's step program, and hands it to the native runtime, which checks every shape."""

import contextlib
import json
import math
import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qiln import _native, records
from qiln.info import KvShape, ModelInfo
from qiln.runner import Floats
from qiln.targets.cpu import program


class StoredProgram:
    """Damage shows as OSError, ValueError or TypeError, here or in `build`."""

    def __init__(self, folder: Path, info: ModelInfo) -> None:
        text = (folder / program.PROGRAM_FILE).read_bytes()
        self.program = records.from_json(program.Program, json.loads(text))
        layers = (op for op in self.program.ops if isinstance(op, program.Attention))
        if tuple(KvShape(op.kv_heads, op.head_dim) for op in layers) != info.kv:
            raise ValueError("its layers are not those of the manifest")
        if len(self.program.adapters) != len(info.adapters):
            raise ValueError("its adapters are not those of the manifest")
        with open(folder / program.WEIGHTS_FILE, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._advise("MADV_HUGEPAGE")
        self.weights = np.frombuffer(self._mapping, np.uint8)

    def drop_pages(self) -> None:
        """For when the devices have taken their own copies."""
        self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system takes it
            self._mapping.madvise(getattr(mmap, advice))

    def span(self, span: program.Span) -> NDArray[np.uint8]:
        if not 0 <= span.offset <= span.offset + span.size <= len(self.weights) or span.offset % 4:
            raise ValueError("a vector lies outside the weights")
        return self.weights[span.offset : span.offset + span.size]

    def bytes_per_token(self) -> int:
        """The weights that decoding one token reads: no lookup tables, and top_k experts."""
        read: list[program.Projection | None] = []
        for op in self.program.ops:
            if isinstance(op, program.Project):
                read += (half for branch in op.branches for half in (branch.first, branch.second))
            elif isinstance(op, program.Experts):
                read += (part for expert in op.experts[: op.top_k] for part in expert)
        matrices = (self.program.matrices[projection.matrix] for projection in read if projection)
        return sum(
            _native.packed_size(_native.Format[m.format], m.outputs, m.inputs) for m in matrices
        )

    def build(self, ctx_len: int) -> _native.Program:
        built = _native.Program(self.weights)
        for matrix in self.program.matrices:
            layout = _native.Format[matrix.format], matrix.outputs, matrix.inputs
            built.add_matrix(
                matrix.offset, *layout, self._floats(matrix.column_scales), matrix.terms
            )
        for width in self.program.buffers:
            built.add_buffer(width)
        for usual, long, long_beyond in self.program.rotations:
            built.add_rotation(*(long if long and ctx_len > long_beyond else usual))
        for op in self.program.ops:
            self._add(built, op)
        return built

    def _add(self, built: _native.Program, op: program.Op) -> None:
        match op:
            case program.Embed():
                built.embed(*op)
            case program.AddPositions():
                built.add_positions(*op)
            case program.Norm():
                gain = self.span(op.gain).view(np.float32)
                built.norm(op.out, op.x, gain, self._floats(op.bias), op.eps, op.centered)
            case program.Rope():
                built.rope(*op)
            case program.Activate():
                built.activate(op.out, op.x, _native.Activation[op.kind], op.factor)
            case program.AddResidual():
                built.add_residual(*op)
            case program.Adjust():
                low, high = op.bounds or (-math.inf, math.inf)
                built.adjust(op.out, op.x, op.scale, low, high, op.soft_cap or 0)
            case program.Project():
                built.project(op.x, [self._branch(branch) for branch in op.branches])
            case program.Attention():
                window = min(op.window or _native.MAX_POSITION, _native.MAX_POSITION)
                built.attention(
                    *(op.out, op.q, op.k, op.v, op.heads, op.kv_heads, op.head_dim),
                    *(op.scale, window, op.soft_cap or 0),
                    *(op.alibi_slopes, op.alibi_gain, op.alibi_bfloat16),
                )
            case program.Experts():
                experts = [
                    _native.Expert(
                        self._branch(program.Branch(op.out, gate, op.kind, up)),
                        self._branch(program.Branch(op.out, down, None, None)),
                    )
                    for gate, up, down in op.experts
                ]
                built.experts(op.out, op.x, op.scores, experts, op.top_k, op.renormalize)
            case program.SelectRows():
                built.select_rows(op.buffers)

    def _branch(self, branch: program.Branch) -> _native.Branch:
        kind = None if branch.kind is None else _native.Activation[branch.kind]
        second = None if branch.second is None else self._projection(branch.second)
        return _native.Branch(branch.out, self._projection(branch.first), kind, second)

    def _projection(self, stored: program.Projection) -> _native.Projection:
        return _native.Projection(stored.matrix, stored.site, self._floats(stored.bias))

    def _floats(self, span: program.Span | None) -> Floats | None:
        return None if span is None else self.span(span).view(np.float32)
