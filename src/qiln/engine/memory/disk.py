"""A prefix cache that outlives the process.

A page's file is named by a hash of the model, the adapter and the key of every page up to its own.
One thread writes pages out while steps run. They are read back a little at each step.
"""

import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from queue import SimpleQueue
from weakref import WeakKeyDictionary

from qiln.engine.memory.base import Memory
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.memory.prefix_folder import PrefixFolder
from qiln.engine.sequence import SequenceState
from qiln.errors import StorageError
from qiln.progress import notice
from qiln.runner import Limits, Runner

_SECONDS_A_STEP = 0.05  # of reading
_MOST_UNWRITTEN = 2**16  # a disk that falls this far behind misses some pages


@dataclass(frozen=True, slots=True)
class _Entry:
    memory: Memory
    slot: int
    index: int  # of the page that it goes with
    name: str


@dataclass
class _Record:
    """Of a sequence that is running."""

    hashes: list[str]  # of the adapter, and then of each page
    began_ns: int = field(default_factory=time.time_ns)
    saved: int = 0  # pages
    unread: deque[_Entry] = field(default_factory=deque)
    matched: int = 0  # pages on disk
    usable: int = 0


class DiskBackedManager(MemoryManager):
    def __init__(
        self,
        limits: Limits,
        prefix_tokens: int,
        folder: PrefixFolder,
        identity: str,
        runner: Runner,
    ) -> None:
        """`identity` covers everything besides the adapter and the prompt that KV depends on."""
        super().__init__(limits, prefix_tokens)
        self._folder = folder
        self._identity = identity
        self._bytes_of = runner.memory
        self._records: dict[SequenceState, _Record] = {}
        # The index of the page whose file was damaged, for when the sequence is admitted again.
        self._damaged: WeakKeyDictionary[SequenceState, int] = WeakKeyDictionary()
        self._unwritten: SimpleQueue[tuple[_Entry, object, int] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="qiln-prefixes", daemon=True)
        self._writer.start()

    def admit(self, seq: SequenceState) -> bool:
        if not super().admit(seq):
            return False
        record = self._records[seq] = _Record([_hash(self._identity, seq.adapter_digest)])
        limit = min(seq.wants_logits_from // self.size, self._damaged.get(seq, sys.maxsize))
        matched = published = self.pages.held[seq].published
        while matched < limit and self._name(seq, self.pages, matched) in self._folder:
            matched += 1
        counts = range(matched, published, -1)
        usable = next((count for count in counts if self._can_resume(seq, count)), 0)
        record.matched, record.usable = matched, usable
        if usable:
            self.loading.add(seq)
            record.unread.extend(
                _Entry(kind, slot, index, self._name(seq, kind, index))
                for kind in self.kinds
                for index, slot in kind.blank_slots(seq, usable).items()
            )
        elif counts:
            self._plan_resume_points(seq, matched)
        return True

    def load_some(self, seq: SequenceState) -> bool:
        record, began = self._records[seq], time.perf_counter()
        while record.unread:
            entry = record.unread.popleft()
            if not self._folder.read(entry.name, self._bytes_of(entry.memory.kind, entry.slot)):
                self._damaged[seq] = entry.index
                return False
            if record.unread and time.perf_counter() - began > _SECONDS_A_STEP:
                return True
        self.loading.remove(seq)
        seq.cached = record.usable * self.size
        self._publish(seq, record.usable)
        self._offer_last_page(seq)
        self._keep_resume_point(seq, record.usable)
        self._plan_resume_points(seq, record.matched)
        return True

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._records.pop(seq, None)

    def close(self) -> None:
        """Finishes writing. The runner must still be open."""
        self._unwritten.put(None)
        self._writer.join()

    def _on_resume_point(self, seq: SequenceState, count: int) -> None:
        record, pages = self._records[seq], self.pages.held[seq].pages
        for kind in self.kinds:
            needed = kind.needs(count)
            for index in needed[record.saved :] if kind is self.pages else needed:
                slot = kind.cached_slot(pages[index])
                if slot is not None and self._unwritten.qsize() < _MOST_UNWRITTEN:
                    entry = _Entry(kind, slot, index, self._name(seq, kind, index))
                    # A page is of no use without those before it, so it is dated to go first.
                    used_ns = record.began_ns - 1000 * index
                    self._unwritten.put((entry, kind.slots.stamps[slot], used_ns))
        record.saved = max(record.saved, count)

    def _name(self, seq: SequenceState, memory: Memory, index: int) -> str:
        hashes = self._records[seq].hashes
        for page in range(len(hashes) - 1, index + 1):
            hashes.append(_hash(hashes[-1], " ".join(map(str, seq.page_key(page, self.size)))))
        return f"{hashes[index + 1]}.{memory.kind}"

    def _can_resume(self, seq: SequenceState, count: int) -> bool:
        return all(
            self._name(seq, kind, index) in self._folder
            for kind in self.others
            for index in reversed(kind.needs(count))
        )

    def _write(self) -> None:
        warned = False
        while job := self._unwritten.get():
            try:
                self._write_one(*job)
            except (OSError, StorageError) as error:
                if not warned:
                    notice(f"some prefixes are not being kept in {self._folder.path}: {error}")
                warned = True
        with suppress(OSError):
            self._folder.trim()

    def _write_one(self, entry: _Entry, stamp: object, used_ns: int) -> None:
        stamps, data = entry.memory.slots.stamps, self._bytes_of(entry.memory.kind, entry.slot)
        self._folder.write(entry.name, data, used_ns, lambda: stamps.get(entry.slot) is stamp)


def _hash(before: str, key: str) -> str:
    """Clients choose the tokens, so no two prefixes may be made to collide."""
    return sha256(f"{before} {key}".encode()).hexdigest()[:32]
