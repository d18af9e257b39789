"""What every kind of memory can say and do.

The prefix cache works in whole pages. A *resume point* is a number of pages after which a sequence
can start, because every kind of memory has cached what it needs there.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from qiln.engine.memory.slots import Slots
from qiln.engine.sequence import SequenceState
from qiln.runner import MemoryKind


class Memory(ABC):
    """It keeps a record of each sequence from `admit` to `release`.

    `pages` is always a sequence's full KV pages. A page's number stands for the whole prefix that
    ends with it, so the other kinds cache their slots under those numbers.

    The defaults suit a memory that is written once, and that does not change from token to token.
    """

    kind: ClassVar[MemoryKind]  # what the runner calls one of its slots
    chunk_field: ClassVar[str]  # the field of `Chunk` that `prepare` fills
    cuts_back: ClassVar[bool] = True  # it can drop a chunk's last tokens and keep the others
    resumes_anywhere: ClassVar[bool] = True  # otherwise, only where `keep` was called

    slots: Slots
    longest_chunk = sys.maxsize  # that a sequence can be promised room for

    @abstractmethod
    def fits(self, seq: SequenceState, pages: Sequence[int]) -> bool:
        """Whether there is room to admit it, starting after these cached pages."""

    @abstractmethod
    def admit(self, seq: SequenceState, pages: Sequence[int]) -> None: ...

    @abstractmethod
    def release(self, seq: SequenceState) -> None: ...

    @abstractmethod
    def audit(self) -> None:
        """Checks the slots against the records."""

    # One step.

    def reach(self, seq: SequenceState, end: int) -> int:
        """How far towards `end` its next chunk may go. That is at least one token."""
        return end

    @abstractmethod
    def prepare(self, seq: SequenceState, start: int, end: int, tentative: bool) -> Any:
        """The slots for a chunk that `reach` allows. A `tentative` one can be taken back."""

    def settle(self, seq: SequenceState) -> bool:
        """Whether the known tokens of the prepared tentative chunk will stand, even if it is taken
        back."""
        return True

    def overwrites(self, seq: SequenceState) -> bool:
        """Whether the prepared chunk destroys what it reads, and so cannot be run twice."""
        return False

    def commit(self, seq: SequenceState) -> None:  # noqa: B027
        """The prepared chunk has run, and stands."""

    def take_back(self, seq: SequenceState) -> None:  # noqa: B027
        """A tentative chunk has run, and does not stand."""

    def trim(self, seq: SequenceState, count: int) -> None:  # noqa: B027
        """Gives back what the tokens after `count` pages will not read."""

    # The prefix cache.

    def needs(self, count: int) -> range:
        """Resuming after `count` pages takes one slot for each of these pages."""
        return range(0)

    def cached_slot(self, page: int) -> int | None:
        """Its slot that goes with a cached page."""
        return self.slots.get(page)

    def offer(self, seq: SequenceState, page: int) -> None:  # noqa: B027
        """The sequence stands at the end of this cached page, where `keep` may later be called."""

    def can_keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> bool:
        """Whether it still has what it `needs` there."""
        return True

    def keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> None:  # noqa: B027
        """Caches what it `needs` there, for as long as there is room."""

    def blank_slots(self, seq: SequenceState, count: int) -> dict[int, int]:
        """Moves it on to `count` pages. The caller fills the slots, given by their page's index."""
        return {}
