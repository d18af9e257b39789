"""Reads a package's step program, and hands it to the native runtime, which checks every shape."""

import contextlib
import mmap
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.info import GraphInfo
from qiln.store.artifacts import Package
from qiln.targets.cpu import program
from qiln.targets.watch import WatchedFile

# Calibration puts proxies in the matrices' place.
AddMatrix = Callable[[_native.Program, program.Fields], None]


def add_stored_matrix(built: _native.Program, fields: program.Fields) -> None:
    built.add("Matrix", fields)


class StoredProgram:
    """Damage shows as OSError, ValueError or TypeError, here or in `build`."""

    def __init__(self, package: Package, graph: GraphInfo) -> None:
        folder, info = package.folder, package.info
        text = (folder / info.file_name(graph, program.PROGRAM_FILE)).read_bytes()
        self.program, self._graph = msgspec.json.decode(text, type=program.Program), graph
        if len(self.program.adapters) != len(info.adapters):
            raise ValueError("its adapters are not those of the manifest")
        self._watched = WatchedFile(package, program.WEIGHTS_FILE)
        self._mapping = mmap.mmap(self._watched.file.fileno(), 0, access=mmap.ACCESS_READ)
        self._advise("MADV_HUGEPAGE")
        self.weights = np.frombuffer(self._mapping, np.uint8)
        self._guard = _native.MappingGuard(self.weights)

    def was_touched(self) -> bool:
        """As for a `WatchedFile`."""
        if self._guard.tripped():
            raise self._watched.changed()
        return self._watched.was_touched()

    def close(self) -> None:
        self._watched.file.close()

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

    def build(self, ctx_len: int, add_matrix: AddMatrix = add_stored_matrix) -> _native.Program:
        built = _native.Program(self.weights)
        for matrix in self.program.matrices:
            add_matrix(built, matrix)
        for width in self.program.buffers:
            built.add("Buffer", {"width": width})
        for each in self.program.rotations:
            rotation = each.long if each.long and ctx_len > each.long_beyond else each.usual
            built.add("Rotation", msgspec.structs.asdict(rotation))
        for op in self.program.ops:
            built.add(str(op.get("is")), op)
        whole = _native.MAX_POSITION
        if built.kv_layers() != [
            (k.heads, k.head_dim, min(k.window or whole, whole), k.rotary) for k in self._graph.kv
        ]:
            raise ValueError("its layers are not those of the manifest")
        return built
