"""Finished responses, for `previous_response_id`. They live in memory, and the oldest make way."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from qiln.serve.errors import ApiError

_OVERHEAD = 400  # bytes of bookkeeping for each


@dataclass(frozen=True)
class Stored:
    """Both are JSON, whose size is plain to see."""

    response: bytes
    messages: bytes  # the whole conversation, without its instructions

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _OVERHEAD


class Store:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, response_id: str, entry: Stored) -> None:
        if entry.size > self._most_bytes:
            return
        with self._lock:
            self._entries[response_id] = entry
            self._bytes += entry.size
            while self._bytes > self._most_bytes:
                self._bytes -= self._entries.popitem(last=False)[1].size

    def get(self, response_id: str, *, param: str | None = None, remove: bool = False) -> Stored:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                message = (
                    f"No response {response_id!r} is stored; it may have made way for newer ones. "
                    "Send the whole conversation as input."
                )
                code = "previous_response_not_found" if param else None
                raise ApiError(404, message, param=param, code=code)
            if remove:
                self._bytes -= entry.size
            else:
                self._entries[response_id] = entry
            return entry
