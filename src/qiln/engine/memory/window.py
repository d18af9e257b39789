"""The memory of layers with a sliding window: pages that go back as the window passes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from qiln.engine.memory.base import Memory
from qiln.engine.memory.slots import Slots
from qiln.engine.sequence import SequenceState
from qiln.runner import Limits


@dataclass(slots=True)
class _Held:
    pages: list[int]
    start: int  # the pages before this one have been given back, and are -1
    promised: int  # pages that it can always have


class Window(Memory):
    """Each sequence reserves a window's pages, so they never run out while it runs."""

    kind = "window_page"
    chunk_field = "window_pages"
    resumes_anywhere = False

    def __init__(self, limits: Limits, prefix_tokens: int) -> None:
        self._size = size = limits.page_size
        self.slots = Slots(limits.window_page_count, prefix_tokens // size)
        self._width = self._pages_for(limits.window - 1)  # the earlier pages that a token can see
        if self.slots.count < self._pages_for(limits.ctx_len):
            self.longest_chunk = max(self.slots.count - self._width - 1, 0) * size + 1
        self._held: dict[SequenceState, _Held] = {}

    def fits(self, seq: SequenceState, pages: Sequence[int]) -> bool:
        return self._promise(seq) <= self._unreserved()

    def admit(self, seq: SequenceState, pages: Sequence[int]) -> None:
        start = self.needs(len(pages)).start
        shared = [self.slots.share(self.slots[page]) for page in pages[start:]]
        self._held[seq] = _Held([-1] * start + shared, start, self._promise(seq))

    def release(self, seq: SequenceState) -> None:
        held = self._held.pop(seq)
        self._slide(held, len(held.pages))

    def reach(self, seq: SequenceState, end: int) -> int:
        held = self._held[seq]
        return min(end, (held.start + _reserved(held) + self._unreserved()) * self._size)

    def prepare(self, seq: SequenceState, start: int, end: int, tentative: bool) -> list[int]:
        pages = self._held[seq].pages
        while len(pages) * self._size < end:
            pages.append(self.slots.take())
        return pages

    def trim(self, seq: SequenceState, count: int) -> None:
        self._slide(self._held[seq], self.needs(count).start)

    def needs(self, count: int) -> range:
        return range(max(count - self._width, 0), count)

    def can_keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> bool:
        return self.needs(count).start >= self._held[seq].start

    def keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> None:
        own = self._held[seq].pages
        for index in self.needs(count):
            own[index] = self.slots.publish(pages[index], own[index])

    def blank_slots(self, seq: SequenceState, count: int) -> dict[int, int]:
        held, needed = self._held[seq], self.needs(count)
        self._slide(held, len(held.pages))
        blank = {index: self.slots.take() for index in needed}
        held.pages, held.start = [-1] * needed.start + list(blank.values()), needed.start
        return blank

    def audit(self) -> None:
        self.slots.audit(held.pages[held.start :] for held in self._held.values())
        assert self._unreserved() >= 0

    def _slide(self, held: _Held, start: int) -> None:
        for index in range(held.start, min(start, len(held.pages))):
            self.slots.drop(held.pages[index])
            held.pages[index] = -1
        held.start = start

    def _promise(self, seq: SequenceState) -> int:
        chunk = 1 + self._pages_for(seq.prompt.longest_two_way - 1)  # wherever in a page it starts
        return min(self._pages_for(seq.max_length), self._width + chunk)

    def _unreserved(self) -> int:
        return self.slots.count - sum(map(_reserved, self._held.values()))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._size)


def _reserved(held: _Held) -> int:
    return max(held.promised, len(held.pages) - held.start)
