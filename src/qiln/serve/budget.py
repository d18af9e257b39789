"""A limit on what all requests hold together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from qiln.serve.errors import ApiError


class Budget:
    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit, self._held = limit, unit, 0
        self._lock = threading.Lock()

    def take(self, amount: int) -> None:
        """Refuses with 429 what does not fit now. A negative amount gives back."""
        with self._lock:
            if self._held + amount > self._limit:
                raise ApiError.full(f"it holds {self._limit} {self._unit}")
            self._held += amount

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.take(-amount)
