"""Finished responses, for `previous_response_id`. They live in memory, and the oldest make way."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

from qiln.engine.tenant import current_tenant
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import ApiError
from qiln.serve.reply import encode

_OVERHEAD = 400  # bytes of bookkeeping for each response and message


@dataclass(frozen=True)
class History:
    """A whole conversation, without its instructions. Its turns share their earlier messages."""

    messages: tuple[JsonObject, ...] = ()
    size: int = _OVERHEAD  # in bytes

    def extended(self, messages: list[JsonObject]) -> "History":
        size = self.size + len(encode(messages)) + _OVERHEAD * len(messages)
        return History((*self.messages, *messages), size)


@dataclass(frozen=True)
class StoredResponse:
    response: bytes  # JSON
    history: History  # with the reply

    @property
    def size(self) -> int:
        return len(self.response) + self.history.size


class Store:
    """A key finds only its own responses, and the key that holds the most makes way."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes: Counter[str] = Counter()  # by the key's name, as are the entries
        self._entries: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._lock = threading.Lock()

    def put(self, owner: str, response_id: str, entry: StoredResponse) -> bool:
        """False if it is too large to keep."""
        if entry.size > self._most_bytes:
            return False
        with self._lock:
            self._entries[owner][response_id] = entry
            self._bytes[owner] += entry.size
            while self._bytes.total() > self._most_bytes:
                [(largest, _)] = self._bytes.most_common(1)
                self._bytes[largest] -= self._entries[largest].popitem(last=False)[1].size
            return response_id in self._entries[owner]

    def find(self, owner: str, response_id: str, remove: bool) -> StoredResponse | None:
        with self._lock:
            entry = self._entries[owner].pop(response_id, None)
            if entry and remove:
                self._bytes[owner] -= entry.size
            elif entry:
                self._entries[owner][response_id] = entry
            return entry

    def keep(self, response_id: str, entry: StoredResponse) -> bool:
        return self.put(current_tenant().name, response_id, entry)

    def get(
        self, response_id: str, *, param: str | None = None, remove: bool = False
    ) -> StoredResponse:
        if (entry := self.find(current_tenant().name, response_id, remove)) is None:
            message = (
                f"No response {response_id!r} is stored; it may have been too large, or made way "
                "for newer ones (--max-stored-bytes). Send the whole conversation as input."
            )
            code = "previous_response_not_found" if param == "previous_response_id" else None
            raise ApiError(404, message, param=param, code=code)
        return entry
