"""A prefix cache that outlives the process.

A page's file is named by a hash of the model, the adapter and every token up to the page's end.
One thread writes pages out while steps run. They are read back a little at each step.
"""

import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from qiln.engine.memory.manager import Cache
from qiln.engine.memory.prefix_folder import PrefixFolder
from qiln.engine.memory.slots import Pool
from qiln.engine.sequence import SequenceState
from qiln.progress import notice
from qiln.runner import Limits, MemoryKind

_SECONDS_A_STEP = 0.05  # of reading
_MOST_UNWRITTEN = 2**16  # a disk that falls this far behind misses some pages


class SharedMemory(Protocol):
    """What a runner that shares pages offers besides."""

    def memory(self, kind: MemoryKind, index: int) -> Any:
        """A writable view of a page's or state slot's bytes. Any thread may ask for it."""


class _Entry(NamedTuple):
    kind: MemoryKind
    slot: int
    name: str


@dataclass
class _Record:
    """Of a sequence that is running."""

    hashes: list[str]  # of the salt, and then of each page
    began_ns: int = field(default_factory=time.time_ns)
    saved: int = 0  # pages
    unread: deque[tuple[int, _Entry]] = field(default_factory=deque)  # with the index of its page
    matched: int = 0  # pages on disk
    usable: int = 0


class DiskCache(Cache):
    def __init__(
        self,
        limits: Limits,
        prefix_tokens: int,
        folder: PrefixFolder,
        identity: str,
        runner: SharedMemory,
    ) -> None:
        """`identity` covers everything besides the adapter and the tokens that KV depends on."""
        super().__init__(limits, prefix_tokens)
        self._folder = folder
        self._identity = identity
        self._memory = runner.memory
        self._pools: dict[MemoryKind, Pool] = {
            "page": self.pages,
            "window_page": self.windows,
            "state": self.states,
        }
        self._records: dict[SequenceState, _Record] = {}
        self._unwritten: SimpleQueue[tuple[_Entry, object, int] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="qiln-prefixes", daemon=True)
        self._writer.start()

    def admit(self, seq: SequenceState) -> bool:
        if not super().admit(seq):
            return False
        record = self._records[seq] = _Record([_hash(self._identity, seq.salt.encode())])
        limit = min(seq.wants_logits_from // self.size, seq.loadable)
        matched = seq.published
        while matched < limit and self._name(seq, "page", matched) in self._folder:
            matched += 1
        counts = range(matched, seq.published, -1)
        usable = next((count for count in counts if self._has_checkpoint(seq, count)), 0)
        record.matched, record.usable = matched, usable
        if usable:
            self._begin_loading(seq, record)
        elif counts:
            self.plan_checkpoints(seq, matched)
        return True

    def load_some(self, seq: SequenceState) -> bool:
        record, began = self._records[seq], time.perf_counter()
        while record.unread:
            index, entry = record.unread.popleft()
            if not self._folder.read(entry.name, self._memory(entry.kind, entry.slot)):
                seq.loadable = index
                return False
            if record.unread and time.perf_counter() - began > _SECONDS_A_STEP:
                return True
        seq.loading, seq.cached = False, record.usable * self.size
        self.publish_pages(seq, record.usable)
        if seq.state is not None:
            seq.state = self.states.publish(seq.pages[record.usable - 1], seq.state)
        self.keep_checkpoint(seq, record.usable)
        self.plan_checkpoints(seq, record.matched)
        return True

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._records.pop(seq, None)

    def on_checkpoint(self, seq: SequenceState, count: int) -> None:
        record = self._records[seq]
        for index, entry in self._entries(seq, record.saved, count):
            stamp = self._pools[entry.kind].stamps.get(entry.slot)
            if stamp and self._unwritten.qsize() < _MOST_UNWRITTEN:
                # A page seems older than those before it, without which it is of no use.
                self._unwritten.put((entry, stamp, record.began_ns - 1000 * index))
        record.saved = max(record.saved, count)

    def close(self) -> None:
        """Finishes writing. The runner must still be open."""
        self._unwritten.put(None)
        self._writer.join()

    def _name(self, seq: SequenceState, kind: MemoryKind, index: int) -> str:
        hashes, size = self._records[seq].hashes, self.size
        for page in range(len(hashes) - 1, index + 1):
            tokens = array("q", seq.tokens[page * size : (page + 1) * size])
            hashes.append(_hash(hashes[-1], tokens.tobytes()))
        return f"{hashes[index + 1]}.{kind}"

    def _has_checkpoint(self, seq: SequenceState, count: int) -> bool:
        if self.recurrent and self._name(seq, "state", count - 1) not in self._folder:
            return False
        window = reversed(self.window_before(count))
        return all(self._name(seq, "window_page", index) in self._folder for index in window)

    def _entries(self, seq: SequenceState, first: int, count: int) -> Iterator[tuple[int, _Entry]]:
        """The pages from `first` on, and the rest of what it takes to resume after `count`."""
        places: list[tuple[MemoryKind, int, int]] = []
        places += [("page", index, seq.pages[index]) for index in range(first, count)]
        places += [("window_page", i, seq.window_pages[i]) for i in self.window_before(count)]
        if seq.state is not None:
            slot = seq.state if seq.loading else self.states[seq.pages[count - 1]]
            places.append(("state", count - 1, slot))
        for kind, index, slot in places:
            yield index, _Entry(kind, slot, self._name(seq, kind, index))

    def _begin_loading(self, seq: SequenceState, record: _Record) -> None:
        """Trades the window and state that it shares for blank ones, further on."""
        seq.loading, window = True, self.window_before(record.usable)
        if self.windowed:
            self.slide_window(seq, len(seq.window_pages))
            seq.window_start = window.start
            seq.window_pages = [-1] * window.start + [self.windows.take() for _ in window]
        if seq.state is not None:
            self.states.drop(seq.state)
            seq.state = self.states.take()
        record.unread.extend(self._entries(seq, seq.published, record.usable))

    def _write(self) -> None:
        warned = False
        while job := self._unwritten.get():
            try:
                self._write_one(*job)
            except OSError as error:
                if not warned:
                    notice(f"some prefixes are not being kept in {self._folder.path}: {error}")
                warned = True
        with suppress(OSError):
            self._folder.trim()

    def _write_one(self, entry: _Entry, stamp: object, used_ns: int) -> None:
        stamps, data = self._pools[entry.kind].stamps, self._memory(entry.kind, entry.slot)
        self._folder.write(entry.name, data, used_ns, lambda: stamps.get(entry.slot) is stamp)


def _hash(before: str, data: bytes) -> str:
    """Clients choose the tokens, so no two prefixes may be made to collide."""
    return sha256(before.encode() + data).hexdigest()[:32]
