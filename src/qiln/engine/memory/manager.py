"""A model's kinds of memory as one, and the choice of what the prefix cache keeps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from qiln.engine.memory.base import Memory
from qiln.engine.memory.pages import NoPages, Pages
from qiln.engine.sequence import SequenceState
from qiln.runner import Chunk, Limits

# Besides the one near a prompt's end, resume points lie this many pages before it. So a prompt that
# differs only in a short question, or in a long one, reads little of what comes before again.
_PAGES_BACK = (8, 64)


def _kinds_of(limits: Limits, prefix_tokens: int) -> tuple[Pages, list[Memory]]:
    if limits.whole_inputs:
        return NoPages(limits.page_count, limits.page_size), []
    others: list[Memory] = []
    if limits.state_slots:
        from qiln.engine.memory.recurrent import RecurrentState

        others.append(RecurrentState(limits, prefix_tokens))
    if limits.window:
        from qiln.engine.memory.window import Window

        others.append(Window(limits, prefix_tokens))
    return Pages(limits.page_count, limits.page_size, prefix_tokens), others


@dataclass(slots=True, eq=False, repr=False)
class _Plan:
    """The resume points that a sequence is to leave behind, in pages."""

    exact: list[int]
    rough: list[int]  # not worth cutting a chunk short for


class MemoryManager:
    """Only pages can run out while a sequence runs: the other kinds reserve what it needs."""

    def __init__(self, limits: Limits, prefix_tokens: int = 0) -> None:
        """About `prefix_tokens` tokens that no sequence uses are kept; 0 keeps none."""
        self.size = limits.page_size
        self.pages, self.others = _kinds_of(limits, prefix_tokens)
        self.kinds: list[Memory] = [self.pages, *self.others]
        self.keeps_prefixes = prefix_tokens > 0 and not isinstance(self.pages, NoPages)
        self.cuts_back = all(kind.cuts_back for kind in self.kinds)
        self.resumes_anywhere = all(kind.resumes_anywhere for kind in self.kinds)
        self.longest_chunk = min(limits.max_tokens, *(kind.longest_chunk for kind in self.kinds))
        self.loading: set[SequenceState] = set()  # admitted, but waiting for `load_some`
        self._plans: dict[SequenceState, _Plan] = {}
        if self.others:
            self.pages.slots.on_evict = self._forget_page

    def find(self, seq: SequenceState) -> tuple[list[int], int]:
        """The cached pages that match its tokens, and how many of them it can start after."""
        found = self.pages.find(seq)
        usable = len(found)
        while usable and not all(
            found[index] in kind.slots
            for kind in self.others
            for index in reversed(kind.needs(usable))
        ):
            usable -= 1
        return found, usable

    def fits(self, seq: SequenceState, found: list[int]) -> bool:
        return all(kind.fits(seq, found) for kind in self.kinds)

    def admit(self, seq: SequenceState) -> bool:
        matched, count = self.find(seq)
        found = matched[:count]
        if not self.fits(seq, found):
            return False
        for kind in self.kinds:
            kind.admit(seq, found)
        seq.cached = count * self.size
        self.pages.grow(seq, len(seq.tokens))
        self._plan_resume_points(seq, len(matched))
        return True

    def load_some(self, seq: SequenceState) -> bool:
        """For a sequence that is `loading`. On False, it must be admitted afresh."""
        raise NotImplementedError

    def reach(self, seq: SequenceState, end: int) -> int:
        """How far towards `end` its next chunk may go. That is at least one token."""
        if not self.cuts_back and (plan := self._plans.get(seq)) and plan.exact:
            end = min(end, plan.exact[0] * self.size)
        for kind in self.others:
            end = kind.reach(seq, end)
        return end

    def chunk(self, seq: SequenceState, end: int) -> Chunk:
        """Its next chunk, up to an `end` that `reach` allows."""
        return self._chunk(seq, seq.tokens[seq.cached : end], seq.cached, False)

    def tentative_chunk(self, seq: SequenceState, tokens: list[int], start: int) -> Chunk | None:
        """A chunk with guesses, which can be taken back. None if there is no room for it."""
        end = start + len(tokens)
        if self.reach(seq, end) < end or not self.pages.grow(seq, end):
            return None
        chunk, known = self._chunk(seq, tokens, start, True), len(seq.tokens) - start
        may_settle = not self.cuts_back and start == seq.cached > 0 and 0 < known < len(tokens)
        if may_settle and all(kind.settle(seq) for kind in self.others):
            return replace(chunk, settled=known)
        return chunk

    def overwrites(self, seq: SequenceState) -> bool:
        """Whether its prepared chunk cannot be run twice."""
        return any(kind.overwrites(seq) for kind in self.kinds)

    def note_non_finite(self, seq: SequenceState, position: int) -> None:
        """Nothing from there on enters the prefix cache."""
        held = self.pages.held[seq]
        held.finite_until = min(held.finite_until, position)

    def advance(self, seq: SequenceState, right: int, end: int, settled: int = 0) -> None:
        """Records a chunk that ran to `end`, and that held no wrong guess before `right`."""
        if right > seq.wants_logits_from:
            seq.wants_logits_from = right
        if right < end and not self.cuts_back:
            self.take_back(seq)
            right = seq.cached + settled  # the right tokens after those will run again
        before, count = seq.cached // self.size, right // self.size
        seq.cached = right
        for kind in self.others:
            kind.commit(seq)
        if count == before:
            return
        if self.keeps_prefixes:
            self._publish(seq, min(right, self.pages.held[seq].finite_until) // self.size)
            if not self.resumes_anywhere:
                self._pass_resume_points(seq, before, count)
        for kind in self.others:
            kind.trim(seq, count)

    def take_back(self, seq: SequenceState) -> None:
        """Undoes the tentative chunks since the last `advance`."""
        for kind in self.others:
            kind.take_back(seq)

    def release(self, seq: SequenceState) -> None:
        if seq not in self.pages.held:
            return
        if seq not in self.loading:
            self._keep_resume_point(seq, self.pages.held[seq].published)
        self.loading.discard(seq)
        self._plans.pop(seq, None)
        for kind in reversed(self.kinds):
            kind.release(seq)

    def forget_idle(self) -> None:
        for kind in self.kinds:
            kind.slots.forget_idle()

    def audit(self, running: Iterable[SequenceState]) -> None:
        assert self.pages.held.keys() == set(running) >= {*self.loading, *self._plans}
        for kind in self.kinds:
            kind.audit()
        assert all(self.pages.slots.stamps.keys() >= set(kind.slots) for kind in self.others)

    def _on_resume_point(self, seq: SequenceState, count: int) -> None:
        """Its first `count` pages can now be resumed from."""

    def _chunk(self, seq: SequenceState, tokens: Sequence[int], start: int, guess: bool) -> Chunk:
        end, slots = start + len(tokens), {}
        for kind in self.others:
            slots[kind.chunk_field] = kind.prepare(seq, start, end, guess)
        wanted = end - seq.wants_logits_from if end > seq.wants_logits_from else 0
        pages = self.pages.held[seq].pages
        return Chunk(tokens, start, pages, seq.adapter, wanted, top_k=seq.top_k, **slots)

    def _publish(self, seq: SequenceState, count: int) -> None:
        self.pages.publish(seq, count)
        if self.resumes_anywhere and count:
            self._on_resume_point(seq, count)

    def _offer_last_page(self, seq: SequenceState) -> None:
        held = self.pages.held[seq]
        if seq.cached == held.published * self.size:
            for kind in self.others:
                kind.offer(seq, held.pages[held.published - 1])

    def _keep_resume_point(self, seq: SequenceState, count: int) -> None:
        """Makes `count` pages resumable for as long as there is room, if that can still be done."""
        held = self.pages.held[seq]
        if self.resumes_anywhere or not 0 < count <= held.published:
            return
        if all(kind.can_keep(seq, held.pages, count) for kind in self.others):
            for kind in self.others:
                kind.keep(seq, held.pages, count)
            self._on_resume_point(seq, count)

    def _plan_resume_points(self, seq: SequenceState, matched: int) -> None:
        if self.resumes_anywhere or not self.keeps_prefixes:
            return
        published = self.pages.held[seq].published
        # A conversation's next prompt can differ from this one in its last few tokens, as when the
        # template opens a reply with <think>, and leaves that out of earlier turns.
        last = (seq.prompt_length - (self.size + 1) // 2) // self.size
        # Other prompts are likely to branch off where this one did from those that are cached.
        exact = sorted(count for count in {matched, last} if count > published)
        rough = [last - back for back in _PAGES_BACK if last - back > published]
        self._plans[seq] = _Plan(exact, rough)

    def _pass_resume_points(self, seq: SequenceState, before: int, count: int) -> None:
        plan = self._plans[seq]
        for rough in plan.rough:
            if before <= rough < count:
                self._keep_resume_point(seq, rough if self.cuts_back else before)
        self._offer_last_page(seq)
        while plan.exact and plan.exact[0] <= count:
            self._keep_resume_point(seq, plan.exact.pop(0))

    def _forget_page(self, page: int) -> None:
        for kind in self.others:
            kind.slots.forget(page)
