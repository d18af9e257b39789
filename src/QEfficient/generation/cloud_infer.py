"""`QAICInferenceSession`: named tensors in and out of a package of any target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from QEfficient._keywords import sift_all
from QEfficient._loaded import Loaded, load_package
from QEfficient._logging import logger
from QEfficient._target import PathLike
from qiln.targets.fixed.signature import PADDING, Array, is_state
from qiln.targets.speculative import KEEP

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
        **unused: Any,
    ) -> None:
        sift_all("QAICInferenceSession", unused)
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
        self._warned: set[str] = set()
        self._in_draft_loop = KEEP in self.input_names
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
        buffers = self._known(buffers)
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
        self._in_draft_loop |= KEEP in inputs  # such loops send it to the draft model too
        inputs = self._known(inputs)
        given = {**self._inputs, **{name: np.asarray(value) for name, value in inputs.items()}}
        given = {name: array for name, array in given.items() if array.size or not is_state(name)}
        outputs = self.loaded.run(self._completed(given), self._wanted, self._output_sizes)
        # As on a card, an input stays set. A cache does not: it would undo the state's progress.
        kept = [name for name in inputs if not is_state(name) and name != KEEP]
        self._inputs.update({name: given[name].copy() for name in kept})
        return outputs

    def _known(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        for name in tensors:
            if name not in self.binding_index_map:
                self._warn_once(f"The package has no tensor {name!r}, so it is left out.")
        return {name: x for name, x in tensors.items() if name in self.binding_index_map}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _completed(self, given: dict[str, Array]) -> dict[str, Array]:
        """Puts what hand-written loops send into the form that the program takes."""
        tokens, positions = given.get("input_ids"), given.get("position_ids")
        if tokens is None or positions is None or tokens.shape != positions.shape:
            return given  # the program will name the fault
        signature, tidied = self._program.signature, {}
        if KEEP in self.input_names:
            choice = signature.check({**given, **self._output_sizes})
            tidied[KEEP] = np.zeros(signature.dims(KEEP, choice), np.int64)
            following = positions[:, :1] + np.arange(positions.shape[1])
            astray = (positions != following) & (positions >= 0) & (positions[:, :1] >= 0)
            if len(tidied[KEEP]) > 1 and astray.any():
                self._warn_once("A row's drafts must follow its first position; they now do.")
                positions = np.where(astray, following, positions)
        if self._in_draft_loop and (beyond := positions >= self.loaded.ctx_len).any():
            self._warn_once("Drafts beyond ctx_len are left out, and their logits mean nothing.")
            positions = np.where(beyond, PADDING, positions)
        tokens = np.where((positions == PADDING) & (tokens == PADDING), 0, tokens)
        return {**given, **tidied, "input_ids": tokens, "position_ids": positions}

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
