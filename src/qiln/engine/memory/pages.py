"""Full attention's memory: a KV page for every position, which can be resumed from anywhere."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qiln.engine.memory.base import Memory
from qiln.engine.memory.slots import Slots
from qiln.engine.sequence import SequenceState, T


@dataclass(slots=True, eq=False, repr=False)
class Held:
    pages: list[int]
    published: int  # how many of them are in the prefix cache
    finite_until: int = sys.maxsize  # from this position on, nothing may be published


class Pages(Memory):
    """A full page is cached under its own key and what it follows: a page, or else the adapter.

    A page can stand for its whole prefix because it is never evicted before those that follow it.
    """

    kind = "page"
    chunk_field = "pages"

    def __init__(self, count: int, size: int, prefix_tokens: int = 0) -> None:
        self.slots = Slots(count, prefix_tokens // size)
        self.size = size
        self.held: dict[SequenceState, Held] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def find(self, seq: SequenceState) -> list[int]:
        """The cached pages that hold its longest prefix, short of where it wants outputs."""
        pages: list[int] = []
        for index in range(seq.wants_logits_from // self.size):
            page = self.slots.get(self._key(seq, pages, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def fits(self, seq: SequenceState, pages: Sequence[int]) -> bool:
        needed = self.pages_for(len(seq.tokens)) - len(pages) + self.slots.count_idle(pages)
        # Without a spare page for each growing sequence, the newcomer would soon be preempted.
        size = self.size
        spare = sum(other.max_length > len(held.pages) * size for other, held in self.held.items())
        return needed + spare <= self.slots.available

    def admit(self, seq: SequenceState, pages: Sequence[int]) -> None:
        self.held[seq] = Held([self.slots.share(page) for page in pages], len(pages))

    def outgrown(self, sequences: Iterable[T]) -> list[T]:
        """Those with more tokens than their pages hold."""
        held, size = self.held, self.size
        return [seq for seq in sequences if len(seq.tokens) > len(held[seq].pages) * size]

    def grow(self, seq: SequenceState, tokens: int) -> bool:
        """Gives it pages for that many tokens, or else changes nothing."""
        pages = self.held[seq].pages
        missing = self.pages_for(tokens) - len(pages)
        if missing > self.slots.available:
            return False
        pages += [self.slots.take() for _ in range(missing)]
        return True

    def prepare(self, seq: SequenceState, start: int, end: int, tentative: bool) -> list[int]:
        return self.held[seq].pages

    def publish(self, seq: SequenceState, count: int) -> None:
        held = self.held[seq]
        for index in range(held.published, count):
            key = self._key(seq, held.pages, index)
            held.pages[index] = self.slots.publish(key, held.pages[index])
            held.published = index + 1

    def release(self, seq: SequenceState) -> None:
        held = self.held.pop(seq)
        # The cache grows with the longest prefix, so that two such conversations can take turns.
        self.slots.keep = max(self.slots.keep, 2 * held.published)
        for page in reversed(held.pages):  # so that the last is evicted first
            self.slots.drop(page)

    def needs(self, count: int) -> range:
        return range(count)

    def cached_slot(self, page: int) -> int:
        return page

    def blank_slots(self, seq: SequenceState, count: int) -> dict[int, int]:
        held = self.held[seq]
        return {index: held.pages[index] for index in range(held.published, count)}

    def audit(self) -> None:
        self.slots.audit(held.pages for held in self.held.values())
        befores = (key[0] for key in self.slots if isinstance(key, tuple))
        assert all(isinstance(before, str) or self.slots.is_cached(before) for before in befores)

    def _key(self, seq: SequenceState, pages: list[int], index: int) -> tuple[object, ...]:
        return pages[index - 1] if index else seq.adapter_digest, seq.page_key(index, self.size)


class NoPages(Pages):
    """For a graph that reads each input whole, and keeps nothing from one step to the next."""

    def pages_for(self, tokens: int) -> int:
        return 0

    def fits(self, seq: SequenceState, pages: Sequence[int]) -> bool:
        return True
