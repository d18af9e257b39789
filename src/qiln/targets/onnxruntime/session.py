"""An ONNX Runtime session whose KV stays bound, in the provider's memory, between runs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qiln.errors import CapacityError, OptionError, TargetError
from qiln.targets.cpu import machine
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import RETAINED, Array, Signature
from qiln.targets.watch import WatchedFile

CPU = "CPUExecutionProvider"
# These may write a cache over itself, which saves copying all of it at every step.
# Other providers promise no such thing, so they write to a second set, and the sets swap.
SCATTER_IN_PLACE = {CPU}
_ON_CUDA = {"CUDAExecutionProvider", "TensorrtExecutionProvider"}
_FATAL_ONLY = 4  # failures reach the caller as exceptions, so they need no logging


class OrtSession(Session):
    def __init__(
        self,
        graph: Path,
        weights: WatchedFile,
        signature: Signature,
        providers: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(signature)
        providers = providers or (CPU,)
        self._weights = weights
        try:
            self._session = _load(graph, providers, threads)
        except BaseException:
            weights.file.close()
            raise
        self._device = "cuda" if providers[0] in _ON_CUDA else "cpu"
        self._caches = self._new_caches()
        in_place = set(providers) <= SCATTER_IN_PLACE
        self._spares = self._caches if in_place else self._new_caches()
        self._bound = self._bind(self._caches, self._spares)
        self._bound_next = self._bind(self._spares, self._caches)

    def _new_caches(self) -> dict[str, Any]:
        try:
            return {
                name: ort.OrtValue.ortvalue_from_numpy(
                    np.zeros(self.signature.dims(name), np.float32), self._device
                )
                for name in self.signature.states
            }
        except (MemoryError, RuntimeError) as error:
            raise CapacityError(
                f"there is no room for the KV cache ({_summary(error)}); lower max_batch or ctx_len"
            ) from error

    def _bind(self, sources: Mapping[str, Any], results: Mapping[str, Any]) -> Any:
        bound = self._session.io_binding()
        for name in sources:
            bound.bind_ortvalue_input(name, sources[name])
            bound.bind_ortvalue_output(name + RETAINED, results[name])
        return bound

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        self._weights.was_touched()
        for name, array in inputs.items():
            if name in self._caches:
                self._caches[name].update_inplace(array)
            else:
                self._bound.bind_cpu_input(name, array)
        results = {
            name: np.empty(self.signature.dims(name, specialisation), np.float32)
            for name in self.signature.results
        }
        for name, array in results.items():
            self._bound.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
        try:
            self._session.run_with_iobinding(self._bound)
        except Exception as error:  # its exception classes have no other base in common
            raise TargetError(f"ONNX Runtime failed in a step: {_summary(error)}") from error
        if self._weights.was_touched():  # it is whole again, but the step may have read it torn
            raise self._weights.changed()
        self._caches, self._spares = self._spares, self._caches
        self._bound, self._bound_next = self._bound_next, self._bound
        return {
            name: results[name] if name in results else self._copy_cache(name) for name in outputs
        }

    def _copy_cache(self, output: str) -> Array:
        return np.array(self._caches[output.removesuffix(RETAINED)].numpy())

    def clear_slot(self, slot: int) -> None:
        for name, cache in self._caches.items():
            values = self._copy_cache(name)
            values[slot] = 0
            cache.update_inplace(values)

    def _release(self) -> None:
        self._weights.file.close()
        del self._bound, self._bound_next, self._caches, self._spares, self._session


def _load(graph: Path, providers: Sequence[str], threads: int | None) -> Any:
    available = ort.get_available_providers()
    if missing := [name for name in providers if name not in available]:
        raise OptionError(
            f"providers names {', '.join(missing)}, which this build of ONNX Runtime lacks; "
            f"it has {', '.join(available)}"
        )
    settings = ort.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    # Its own default counts the machine's cores, whatever this process is allowed.
    settings.intra_op_num_threads = threads or machine.allowed_threads()
    try:
        session = ort.InferenceSession(graph, settings, providers, enable_fallback=False)
    except Exception as error:
        raise TargetError(f"ONNX Runtime cannot load {graph}: {_summary(error)}") from error
    # A provider whose libraries are missing is dropped with no more than a line in the log.
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise TargetError(
            f"ONNX Runtime could not start {', '.join(dropped)}; install the driver and "
            "libraries that it needs, or leave it out of providers"
        )
    return session


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
