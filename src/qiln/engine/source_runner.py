"""Runs the graph of a source, and remembers a span's rows, as the prefix cache does pages.

Cached pages seldom end just where a picture does, so a second question needs some rows again.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from qiln.engine.requests.request import LoadedAdapter, Request, check_finite
from qiln.errors import CapacityError, QilnError, RequestError, StorageError
from qiln.info import GraphInfo
from qiln.lora import Adapter
from qiln.prompt import Made, Source
from qiln.runner import BASE_MODEL, Floats, Runner, StepResult

if TYPE_CHECKING:
    from qiln.engine.memory.prefix_folder import PrefixFolder

KEPT_BYTES = 64 * 2**20


def rows_key(source: Source, request: Request) -> str:
    """Requests share rows whatever their adapters, unless those can change the source's graph."""
    adapter = request.lease
    changes = adapter and (adapter.parts is None or source.graph in adapter.parts)
    adapted = adapter.digest if adapter and changes else ""
    return f"{source.graph} {source.digest} {adapted} {request.cache_salt}"


class SourceRunner:
    """One thread at a time calls `make`. Any other may call the rest."""

    def __init__(
        self,
        declared: Callable[[str], GraphInfo],
        open_graph: Callable[[str], Runner],
        kept_bytes: int = 0,
        folder: "PrefixFolder | None" = None,
        identity: str = "",
    ) -> None:
        """A graph is opened on first use. `identity` covers the model, in the `folder`'s names."""
        self._declared, self._open = declared, open_graph
        self._kept_bytes, self._folder, self._identity = kept_bytes, folder, identity
        self._kept: dict[str, Floats] = {}  # the one that was used last is last
        self._keeping, self._running = Lock(), Lock()
        self._runners: dict[str, Runner] = {}
        self._live: dict[str, tuple[Adapter, int]] = {}  # the one adapter that each graph holds
        self._closed = False

    def recall(self, key: str) -> Floats | None:
        with self._keeping:
            if key in self._kept:
                self._kept[key] = self._kept.pop(key)
            return self._kept.get(key)

    def make(self, key: str, source: Source, adapter: LoadedAdapter | None) -> Made | QilnError:
        """It shares no memory with other requests, so they can go on after any failure."""
        try:
            with self._running:
                if "memory" in (graph := self._declared(source.graph)).outputs:
                    return self._run(graph, source, adapter, 1).sources[0]
                rows = self._load_or_run(key, source, adapter)
        except QilnError as error:
            return error
        except Exception as error:
            kind = CapacityError if isinstance(error, MemoryError) else RequestError
            return kind(f"the graph {source.graph!r} could not be run: {error!r}")
        with self._keeping:
            self._kept[key] = rows
            excess = sum(each.nbytes for each in self._kept.values()) - self._kept_bytes
            while excess > 0:
                excess -= self._kept.pop(next(iter(self._kept))).nbytes
        return rows

    def forget(self) -> None:
        with self._keeping:
            self._kept.clear()

    def close(self) -> None:
        """Waits for the run in progress."""
        with self._running:
            self._closed = True
            for runner in self._runners.values():
                runner.close()

    def _load_or_run(self, key: str, source: Source, adapter: LoadedAdapter | None) -> Floats:
        graph = self._declared(source.graph)
        count = source.length // graph.merge if graph.result == "hidden" else 1
        if self._folder is None:
            return self._run(graph, source, adapter, count).outputs[graph.result]
        from hashlib import sha256

        name = f"{sha256(f'{self._identity} {key}'.encode()).hexdigest()[:32]}.rows"
        rows = np.empty((count, graph.width), np.float32)
        if not self._folder.read(name, rows.data.cast("B")):
            rows[:] = self._run(graph, source, adapter, count).outputs[graph.result]
        with suppress(OSError, StorageError):  # the pages' writer reports a disk that fails
            self._folder.write(name, rows.data.cast("B"), time.time_ns(), lambda: True)
        return rows

    def _run(
        self, graph: GraphInfo, source: Source, adapter: LoadedAdapter | None, count: int
    ) -> StepResult:
        if self._closed:
            raise RequestError("the model is closed")
        if graph.name not in self._runners:
            self._runners[graph.name] = self._open(graph.name)
        adapter_id = self._adapter_id(graph.name, adapter)
        result = self._runners[graph.name].step([source.chunk(count, adapter_id)])
        check_finite(result.outputs[graph.result], f"rows of the graph {graph.name!r}")
        return result

    def _adapter_id(self, graph: str, adapter: LoadedAdapter | None) -> int:
        """Loading an adapter takes far less time than a run, so only the latest one stays."""
        if adapter is not None and adapter.parts is None:
            return adapter.id
        if adapter is None or (part := (adapter.parts or {}).get(graph)) is None:
            return BASE_MODEL
        runner = self._runners[graph]
        if graph in self._live and self._live[graph][0] is not part:
            runner.unload_adapter(self._live.pop(graph)[1])
        if graph not in self._live:
            self._live[graph] = part, runner.load_adapter(part)
        return self._live[graph][1]
