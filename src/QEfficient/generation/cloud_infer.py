"""`QAICInferenceSession`: named tensors in and out of a package of any target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from QEfficient._loaded import Loaded, load_package
from QEfficient._target import PathLike
from qiln.targets.fixed.signature import Array, is_state

__all__ = ["Binding", "QAICInferenceSession"]


@dataclass(frozen=True)
class Binding:
    name: str
    index: int
    type: np.dtype[Any]
    dir: str  # "in" or "out"
    dims: list[int]
    size: int  # in bytes


class QAICInferenceSession:
    def __init__(
        self,
        qpc_path: PathLike | Loaded,
        device_ids: Sequence[int] | None = None,
        activate: bool = True,
        enable_debug_logs: bool = False,
    ) -> None:
        self.loaded = (
            qpc_path if isinstance(qpc_path, Loaded) else load_package(qpc_path, device_ids)
        )
        self.qpc_path: Path = self.loaded.path
        self._program = self.loaded.program
        signature = self._program.signature
        self.bindings = [
            Binding(b.name, b.index, b.dtype, "in" if b.is_input else "out", list(b.dims), b.size)
            for b in signature.bindings
        ]
        self.binding_index_map = {binding.name: binding.index for binding in self.bindings}
        self.input_names, self.output_names = list(signature.inputs), list(signature.outputs)
        self.allowed_shapes = [
            [(itemsize, list(dims)) for itemsize, dims in shapes]
            for shapes in signature.allowed_shapes
        ]
        self._inputs: dict[str, Array] = {}
        self._output_sizes: dict[str, Array] = {}
        self._wanted = dict.fromkeys(self.output_names)  # an ordered set
        if enable_debug_logs:
            self.loaded.enable_debug_logs()
        if not activate:
            self.deactivate()

    def activate(self) -> None:
        self._program.activate()

    def deactivate(self) -> None:
        self.loaded.idle_program().deactivate()

    def set_buffers(self, buffers: Mapping[str, Any]) -> None:
        """Inputs are kept for every later run. Of an output, only the shape matters."""
        bindings = [self._program.signature.binding(name) for name in buffers]
        for binding, array in zip(bindings, map(np.array, buffers.values()), strict=True):
            if array.size == 0:
                self._inputs.pop(binding.name, None)
                self._output_sizes.pop(binding.name, None)
                self._wanted.pop(binding.name, None)
            elif binding.is_input:
                self._inputs[binding.name] = array
            else:
                self._output_sizes[binding.name] = array
                self._wanted[binding.name] = None

    def skip_buffers(self, skipped_buffer_names: Iterable[str]) -> None:
        """A skipped `past_*` input keeps its state inside; a skipped output is not returned."""
        self.set_buffers(dict.fromkeys(skipped_buffer_names, ()))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        given = {**self._inputs, **{name: np.asarray(value) for name, value in inputs.items()}}
        given = {name: array for name, array in given.items() if array.size or not is_state(name)}
        outputs = self.loaded.idle_program().run(given, self._wanted, self._output_sizes)
        # As on a card, an input stays set. A cache does not: it would undo the state's progress.
        self._inputs.update({name: given[name].copy() for name in inputs if not is_state(name)})
        return outputs

    def close(self) -> None:
        """Frees the model now, rather than when the session is collected."""
        self.loaded.close()


def session_for(
    qpc_path: PathLike,
    device_ids: Sequence[int] | None,
    enable_debug_logs: bool,
    session: QAICInferenceSession | None,
) -> QAICInferenceSession:
    """The caller's session, once it is known to hold this package; or else a new one."""
    if session is None:
        return QAICInferenceSession(qpc_path, device_ids, enable_debug_logs=enable_debug_logs)
    session.loaded.require_same(qpc_path, device_ids)
    if enable_debug_logs:
        session.loaded.enable_debug_logs()
    return session
