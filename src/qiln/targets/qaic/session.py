"""A compiled program on a card, through `qaicrt`. Every status is checked."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qiln.errors import OptionError, QilnError, TargetError
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import RETAINED, Array, Binding, Signature, is_state
from qiln.targets.qaic import sdk
from qiln.wording import first_line

TIMEOUT_MS = 60_000

_TYPES = {
    "FLOAT_TYPE": "float32",
    "FLOAT_16_TYPE": "float16",
    "INT8_Q_TYPE": "int8",
    "INT8_TYPE": "int8",
    "UINT8_Q_TYPE": "uint8",
    "INT16_Q_TYPE": "int16",
    "INT32_Q_TYPE": "int32",
    "INT32_I_TYPE": "int32",
    "INT64_I_TYPE": "int64",
    "BFLOAT16_TYPE": "uint16",  # its bits, since numpy has no such type
}
_OPAQUE = "uint8"  # such as MXINT8, whose layout is not published

_BUSY = "the device is busy: end the program that holds it, or choose another with devices"
_FULL = "the device is full: free it, use more devices, or compile with a smaller ctx_len"
_ADVICE = {
    "QS_BUSY": _BUSY,
    "QS_AGAIN": _BUSY,
    "QS_NOMEM": _FULL,
    "QS_NOSPC": _FULL,
    "QS_PERM": "you may not use the device: join the group that owns it",
    "QS_NODEV": "there is no such device: check devices",
    "QS_TIMEDOUT": f"the device did not answer in {TIMEOUT_MS // 1000} s: check its state",
}
_MISMATCH = "check that the program was compiled for this SDK, and for these devices and cores"


class QaicSession(Session):
    def __init__(
        self,
        folder: Path | str,
        devices: Sequence[int] | None = None,
        adapters: int | None = None,
        vocab_size: int | None = None,
        *,
        activate: bool = True,
    ) -> None:
        if not sdk.is_qpc(folder):
            raise TargetError(f"{folder} has no {sdk.PROGRAM_FILE}; name a compiled qpc folder")
        self._runtime, api = sdk.import_runtime()
        _require_devices(devices)
        runtime = self._runtime
        with self._calling("opening the program"):
            ids = list(devices or ())
            self._context = runtime.Context(runtime.QIDList(ids)) if ids else runtime.Context()
            self._queue = runtime.Queue(self._context, ids[0] if ids else 0)
            self._qpc = runtime.Qpc(str(folder))
            status, descriptor = self._qpc.getIoDescriptor()
            self._check(status, "reading the program's tensors")
            signature = _read_signature(api, bytes(descriptor))
            super().__init__(replace(signature, adapters=adapters, vocab_size=vocab_size))
            self._active = False
            self._program = self._new_program(ids)
            self._check(self._program.load(), "loading the program")
            count = len(self.signature.bindings)
            self._buffers = [runtime.QBuffer(b"") for _ in range(count)]
            self._dims = runtime.BufferDimensionsVecRef([(1, [0])] * count)
        self._sizes = [0] * count
        self._execution: Any = None
        if activate:
            self.activate()

    def _new_program(self, ids: list[int]) -> Any:
        properties, device = self._runtime.QAicProgramProperties(), None
        if hasattr(properties, "dataPathTimeoutMs"):  # from SDK 1.22
            properties.dataPathTimeoutMs = TIMEOUT_MS
            device = ids[0] if len(ids) == 1 else None
        else:
            properties.SubmitRetryTimeoutMs = TIMEOUT_MS
        if len(ids) > 1:
            properties.devMapping = ":".join(map(str, ids))
        return self._runtime.Program(self._context, device, self._qpc, properties)

    def enable_debug_logs(self) -> None:
        self._check(self._context.setLogLevel(self._runtime.QLogLevel.QL_DEBUG), "setting the log")

    def activate(self) -> None:
        self._require_open()
        if not self._active:
            with self._calling("activating the program"):
                self._check(self._program.activate(), "activating the program")
                self._execution = self._runtime.ExecObj(self._context, self._program)
            self._active = True

    def deactivate(self) -> None:
        if self._active:
            self._active, self._execution = False, None
            with self._calling("deactivating the program"):
                self._check(self._program.deactivate(), "deactivating the program")

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        # No local may hold the ExecObj: a traceback would keep it alive past deactivation.
        signature = self.signature
        with self._calling("a step"):
            shapes = signature.allowed_shapes[specialisation]
            for binding, (itemsize, dims) in zip(signature.bindings, shapes, strict=True):
                if binding.name in inputs:
                    self._set(binding, inputs[binding.name].tobytes(), dims)
                    continue
                # An empty buffer leaves a state on the device. Any other output needs its room.
                is_retained = is_state(binding.name) or binding.name.endswith(RETAINED)
                size = (
                    0 if is_retained and binding.name not in outputs else itemsize * math.prod(dims)
                )
                if size != self._sizes[binding.index]:
                    self._set(binding, bytes(size), dims if size else [0])
            self._check(self._execution.setData(self._buffers, self._dims), "sending a step")
            self._check(self._queue.enqueue(self._execution), "queueing a step")
            self._check(self._execution.waitForCompletion(), "running a step")
            status, results = self._execution.getData()
            self._check(status, "fetching a step's results")
            arrays = {}
            for binding in map(signature.binding, outputs):
                values = np.frombuffer(bytes(results[binding.index]), binding.dtype)
                arrays[binding.name] = values.reshape(shapes[binding.index][1]).copy()
        return arrays

    def _set(self, binding: Binding, data: bytes, dims: list[int]) -> None:
        self._buffers[binding.index] = self._runtime.QBuffer(data)
        self._dims[binding.index] = (binding.dtype.itemsize, dims)
        self._sizes[binding.index] = len(data)

    def _release(self) -> None:
        try:
            self.deactivate()
        finally:
            del self._program, self._qpc, self._queue, self._context

    def _check(self, status: Any, doing: str) -> None:
        statuses = self._runtime.QStatus
        if status == statuses.QS_SUCCESS:
            return
        names = (name for name in dir(statuses) if name.startswith("QS_"))
        name = next((name for name in names if status == getattr(statuses, name)), str(status))
        raise _failure(doing, name, _ADVICE.get(name, _MISMATCH))

    @contextmanager
    def _calling(self, doing: str) -> Iterator[None]:
        """The runtime's constructors have no status to return, so they raise."""
        try:
            yield
        except QilnError:
            raise
        except Exception as error:
            raise _failure(doing, first_line(error), _MISMATCH) from error


def _failure(doing: str, cause: str, advice: str) -> TargetError:
    return TargetError(
        f"{doing} failed on the card ({cause}); {advice}.\n"
        f"To see each device's state, run: {sdk.root()}/tools/qaic-util -q"
    )


def _require_devices(wanted: Sequence[int] | None) -> None:
    present = sdk.available_devices()
    if not present:
        raise TargetError(
            "the Cloud AI runtime sees no card; check its driver, or use another target"
        )
    if missing := [each for each in wanted or () if each not in present]:
        raise OptionError(f"devices lists {missing}, but this machine's cards are {present}")


def _read_signature(api: Any, descriptor: bytes) -> Signature:
    described = api.IoDesc()
    described.ParseFromString(descriptor)
    types = {getattr(api, name): dtype for name, dtype in _TYPES.items() if hasattr(api, name)}
    bindings = tuple(
        Binding(
            each.name,
            each.index,
            np.dtype(types.get(each.type, _OPAQUE)),
            each.dir == api.BUFFER_IO_TYPE_INPUT,
            tuple(each.dims),
        )
        for each in described.selected_set.bindings
    )
    # A program with one specialisation need not list it.
    choices = [choice.shapes for choice in described.allowed_shapes] or [bindings]
    allowed = tuple(
        tuple(
            (binding.dtype.itemsize, list(shape.dims))
            for binding, shape in zip(bindings, shapes, strict=True)
        )
        for shapes in choices
    )
    return _prefill_first(Signature(bindings, allowed))


def _prefill_first(signature: Signature) -> Signature:
    """The runtime promises no order. Prefill scores one token a row, of the most."""

    def sizes(choice: int) -> tuple[int, int, int]:
        rows, width = signature.dims("input_ids", choice)[:2]
        return signature.dims("logits", choice)[1], -width, rows

    if "input_ids" not in signature.inputs or "logits" not in signature.outputs:
        return signature  # not a decoder, which the caller will say
    order = sorted(range(len(signature.allowed_shapes)), key=sizes)
    return replace(signature, allowed_shapes=tuple(signature.allowed_shapes[n] for n in order))
