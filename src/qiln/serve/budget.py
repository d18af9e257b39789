"""A limit on what all requests hold together."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from qiln.engine.tenant import current_tenant
from qiln.serve.errors import ApiError


class Budget:
    """One key may take it all. Another can then still take its equal share, beyond the limit."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit = limit, unit
        self._held: Counter[str] = Counter()  # by the name of each key that holds some
        self._lock = threading.Lock()

    def take(self, amount: int) -> None:
        """Refuses with 429 what does not fit now. A negative amount gives back."""
        self._change(current_tenant().name, amount)

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        name = current_tenant().name
        self._change(name, amount)
        try:
            yield
        finally:
            self._change(name, -amount)

    def _change(self, name: str, amount: int) -> None:
        with self._lock:
            held = self._held + Counter({name: amount})  # which drops those that hold nothing
            if amount > 0 and held.total() > self._limit and held[name] > self._limit // len(held):
                raise ApiError.full(f"it holds {self._limit} {self._unit}")
            self._held = held
