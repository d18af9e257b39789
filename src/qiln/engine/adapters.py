"""Adapters by name, and how long their weights stay in the runner."""

import threading
import weakref
from functools import partial
from reprlib import repr as brief
from typing import TYPE_CHECKING

from qiln.engine.requests.intake import Intake
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.worker import Worker
from qiln.errors import AdapterError
from qiln.info import ModelInfo, PoolingInfo
from qiln.runner import Runner

if TYPE_CHECKING:
    from qiln.lora import Adapter


_NAMES_LISTED = 10


class AdapterTable:
    def __init__(self, runner: Runner, info: ModelInfo, worker: Worker) -> None:
        self._info = info
        self._runner = runner
        self._worker = worker
        # An export holds an adapter in another type, so its KV may differ from a live copy's.
        self._baked = {
            adapter.name: LoadedAdapter(id_, f"baked {adapter.digest}")
            for id_, adapter in enumerate(info.adapters, 1)
        }
        self._live: dict[str, LoadedAdapter] = {}
        self._ids: set[int] = set()  # of the live adapters that the runner holds
        self._loading = threading.Lock()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple({**self._baked, **self._live})

    def get(self, name: str | None) -> LoadedAdapter | None:
        if name is None:
            return None
        found = (self._live.get(name) or self._baked.get(name)) if isinstance(name, str) else None
        if found is None:
            raise self._unknown(name)
        return found

    def load(
        self,
        name: str,
        adapter: "Adapter",
        intake: Intake | None = None,
        pooling: PoolingInfo | None = None,
    ) -> None:
        with self._loading:
            self._worker.check_alive()
            main, parts = adapter.by_graph(self._info)
            id_ = self._runner.load_adapter(main)
            loaded = LoadedAdapter(id_, adapter.digest, intake, adapter.labels, pooling, parts)
            self._ids.add(loaded.id)
        weakref.finalize(loaded, self._worker.post, partial(self._free, loaded.id)).atexit = False
        self._live[name] = loaded

    def add(self, name: str, adapter: LoadedAdapter) -> None:
        """For one that needs nothing of the runner."""
        self._live[name] = adapter

    def unload(self, name: str) -> None:
        if self._live.pop(name, None):
            return
        if name in self._baked:
            raise AdapterError(f"adapter {name!r} is part of the export; export again without it")
        raise self._unknown(name)

    def close(self) -> None:
        """Waits for a load in progress, and empties the runner, which may outlive the engine."""
        with self._loading:
            self._live.clear()
            for id_ in list(self._ids):
                self._free(id_)

    def _free(self, id_: int) -> None:
        self._ids.remove(id_)
        self._runner.unload_adapter(id_)

    def _unknown(self, name: object) -> AdapterError:
        names = self.names
        listed = ", ".join(names[:_NAMES_LISTED]) + (", ..." if names[_NAMES_LISTED:] else "")
        known = f"the loaded ones are {listed}" if names else "none is loaded"
        return AdapterError(f"unknown adapter {brief(name)}; {known}")
