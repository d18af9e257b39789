"""Recurrent layers' memory: one state, which cannot be cut back.

A step reads one slot and may write another. That is how a chunk is taken back, and how the prefix
cache gets its snapshots: a slot that is cached is never written again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qiln.engine.memory.base import Memory
from qiln.engine.memory.slots import Slots
from qiln.engine.sequence import SequenceState
from qiln.runner import Limits

_TOKENS_PER_SNAPSHOT = 512  # of the tokens that the prefix cache keeps
_FEWEST_SNAPSHOTS = 4


@dataclass(slots=True)
class _Held:
    state: int
    next_state: int | None = None  # a second slot, when a step must leave `state` as it is
    settling: bool = False  # the step moves `state` on too, as far as its known tokens
    snapshot: int | None = None  # the page of its latest snapshot


class RecurrentState(Memory):
    """Each sequence reserves two slots, so they never run out while it runs."""

    kind = "state"
    chunk_field = "states"
    cuts_back = False
    resumes_anywhere = False

    def __init__(self, limits: Limits, prefix_tokens: int) -> None:
        self.slots = Slots(limits.state_slots)
        self._size = limits.page_size
        self._snapshots_kept = max(prefix_tokens // _TOKENS_PER_SNAPSHOT, _FEWEST_SNAPSHOTS)
        self._held: dict[SequenceState, _Held] = {}
        # The pages of snapshots that nobody has asked to keep: their sequence's next replaces them.
        self._replaceable: set[int] = set()

    def fits(self, seq: SequenceState, pages: Sequence[int]) -> bool:
        return 2 * (len(self._held) + 1) <= self.slots.count

    def admit(self, seq: SequenceState, pages: Sequence[int]) -> None:
        self.slots.keep = self._snapshots_kept + len(self._held) + 1
        if pages:
            self._held[seq] = _Held(self.slots.share(self.slots[pages[-1]]))
            self._replaceable.discard(pages[-1])
        else:
            self._held[seq] = _Held(self.slots.take())

    def release(self, seq: SequenceState) -> None:
        self.take_back(seq)
        held = self._held.pop(seq)
        self.slots.drop(held.state)
        if held.snapshot is not None:
            self._replaceable.discard(held.snapshot)

    def reach(self, seq: SequenceState, end: int) -> int:
        page_end = end - end % self._size  # a snapshot can be taken only there
        return page_end if end < len(seq.tokens) and page_end > seq.cached else end

    def prepare(self, seq: SequenceState, start: int, end: int, tentative: bool) -> tuple[int, int]:
        held = self._held[seq]
        if held.next_state is None:
            if not (tentative or seq.repeatable or held.state in self.slots.stamps):
                return held.state, held.state
            held.next_state = self.slots.take()
        # A chunk that starts past what stands follows a tentative one, and goes on from its state.
        return held.next_state if start > seq.cached else held.state, held.next_state

    def settle(self, seq: SequenceState) -> bool:
        held = self._held[seq]
        held.settling = not (seq.repeatable or held.state in self.slots.stamps)
        return held.settling

    def overwrites(self, seq: SequenceState) -> bool:
        held = self._held[seq]
        return seq.cached > 0 and (held.next_state is None or held.settling)

    def commit(self, seq: SequenceState) -> None:
        held = self._held[seq]
        if held.next_state is not None:
            self.slots.drop(held.state)
            held.state, held.next_state, held.settling = held.next_state, None, False

    def take_back(self, seq: SequenceState) -> None:
        held = self._held[seq]
        if held.next_state is not None:
            self.slots.drop(held.next_state)
            held.next_state, held.settling = None, False

    def needs(self, count: int) -> range:
        return range(count - 1, count)

    def offer(self, seq: SequenceState, page: int) -> None:
        held = self._held[seq]
        if held.snapshot in self._replaceable:
            self._replaceable.remove(held.snapshot)
            self.slots.forget(held.snapshot)
        if page not in self.slots:
            self._replaceable.add(page)
        held.state, held.snapshot = self.slots.publish(page, held.state), page

    def can_keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> bool:
        return pages[count - 1] in self.slots

    def keep(self, seq: SequenceState, pages: Sequence[int], count: int) -> None:
        self._replaceable.discard(pages[count - 1])

    def blank_slots(self, seq: SequenceState, count: int) -> dict[int, int]:
        held = self._held[seq]
        self.slots.drop(held.state)
        held.state = self.slots.take()
        return {count - 1: held.state}

    def audit(self) -> None:
        pairs = ((held.state, held.next_state) for held in self._held.values())
        self.slots.audit([slot for slot in pair if slot is not None] for pair in pairs)
        assert self._replaceable <= {held.snapshot for held in self._held.values()}
