"""What sequences hold of the runner's memory, and what the prefix cache keeps of it.

Full KV pages can be resumed from anywhere. Windowed and recurrent layers can be resumed only from
a checkpoint: the end of a cached page, for which the window pages before it and a snapshot of the
state were kept too. Both are cached under the number of the full page that they go with.
"""

from collections.abc import Iterable

from qiln.engine.memory.slots import PagePool, Pool
from qiln.engine.sequence import SequenceState
from qiln.runner import Limits

_TOKENS_PER_SNAPSHOT = 512  # of the tokens that the cache keeps
_FEWEST_SNAPSHOTS = 4
# Besides the one near a prompt's end, checkpoints lie this many pages before it. So a prompt that
# differs only in a short question, or in a long one, reads little of what comes before again.
_PAGES_BACK = (8, 64)


class Cache:
    """A sequence that is admitted reserves a window's pages and two state slots.

    So only full pages can run out while it runs.
    """

    def __init__(self, limits: Limits, prefix_tokens: int = 0) -> None:
        """About `prefix_tokens` tokens that no sequence uses are kept; 0 keeps none."""
        self.size = size = limits.page_size
        self.keeps_prefixes = prefix_tokens > 0
        self.pages = PagePool(limits.page_count, size, prefix_tokens // size)
        self.windows = Pool(limits.window_page_count, prefix_tokens // size)
        self.states = Pool(limits.state_slots)
        self.windowed, self.recurrent = limits.window > 0, limits.state_slots > 0
        self.plain = not (self.windowed or self.recurrent)
        self._window_span = self.pages.pages_for(max(limits.window - 1, 0))
        self._snapshots_kept = max(prefix_tokens // _TOKENS_PER_SNAPSHOT, _FEWEST_SNAPSHOTS)
        # For each sequence, the page of its latest snapshot, which its next one replaces.
        self._holders: dict[SequenceState, int | None] = {}
        self._replaceable: set[int] = set()
        if not self.plain:
            self.pages.on_evict = self._forget_checkpoint

    def find(self, seq: SequenceState) -> tuple[list[int], int]:
        """The cached pages that match its tokens, and how many of them it can start after."""
        found = self.pages.find(seq.salt, seq.tokens, seq.wants_logits_from)
        if self.plain:
            return found, len(found)
        usable = run = 0
        for count, page in enumerate(found, 1):
            run = run + 1 if page in self.windows else 0
            if run >= min(count, self._window_span) and (page in self.states or not self.recurrent):
                usable = count
        return found, usable

    def fits(self, seq: SequenceState, found: list[int]) -> bool:
        pages, holders = self.pages, self._holders
        needed = pages.pages_for(len(seq.tokens)) - len(found) + pages.count_idle(found)
        # Without a spare page for each growing sequence, the newcomer would soon be preempted.
        spare = sum(other.max_length > len(other.pages) * self.size for other in holders)
        return (
            needed + spare <= pages.available
            and (not self.recurrent or 2 * (len(holders) + 1) <= self.states.count)
            and (not self.windowed or self._reserved(seq) <= self._unreserved())
        )

    def admit(self, seq: SequenceState) -> bool:
        matched, count = self.find(seq)
        found = matched[:count]
        if not self.fits(seq, found):
            return False
        self._holders[seq] = None
        self.states.keep = self._snapshots_kept + len(self._holders)
        seq.pages = [self.pages.share(page) for page in found]
        seq.published, seq.cached = count, count * self.size
        if self.windowed:
            seq.window_start = start = self.window_before(count).start
            shared = [self.windows.share(self.windows[page]) for page in found[start:]]
            seq.window_pages = [-1] * start + shared
        if self.recurrent and found:
            seq.state = self.states.share(self.states[found[-1]])
            self._replaceable.discard(found[-1])
        elif self.recurrent:
            seq.state = self.states.take()
        self.pages.grow(seq.pages, len(seq.tokens))
        self.plan_checkpoints(seq, len(matched))
        return True

    def load_some(self, seq: SequenceState) -> bool:
        """For a sequence that `admit` left loading. On False, it must be admitted afresh."""
        raise NotImplementedError

    def on_checkpoint(self, seq: SequenceState, count: int) -> None:
        """Its first `count` pages can now be resumed from."""

    def reach(self, seq: SequenceState, end: int) -> int:
        """How far towards `end` its next chunk may go. That is at least one token."""
        if self.recurrent:
            if seq.checkpoints:
                end = min(end, seq.checkpoints[0] * self.size)
            if end < len(seq.tokens) and end - end % self.size > seq.cached:
                end -= end % self.size  # a snapshot can be taken only there
        if self.windowed:
            room = self._reserved(seq) + self._unreserved()
            end = min(end, (seq.window_start + room) * self.size)
        return end

    def prepare(self, seq: SequenceState, end: int, tentative: bool = False) -> None:
        """Finds memory for a chunk that `reach` allows. A `tentative` one can be taken back."""
        while self.windowed and len(seq.window_pages) * self.size < end:
            seq.window_pages.append(self.windows.take())
        if seq.state is None or seq.next_state is not None:
            return
        if tentative or seq.keeps_state or self.states.is_cached(seq.state):
            seq.next_state = self.states.take()

    def prepare_draft(self, seq: SequenceState, end: int) -> bool:
        if self.reach(seq, end) < end or not self.pages.grow(seq.pages, end):
            return False
        self.prepare(seq, end, tentative=True)
        return True

    def advance(self, seq: SequenceState, cached: int) -> None:
        """Records that its last chunk is right up to `cached`: its end, if layers are recurrent."""
        before, count = seq.cached // self.size, cached // self.size
        seq.cached = cached
        if seq.state is not None and seq.next_state is not None:
            self.states.drop(seq.state)
            seq.state, seq.next_state = seq.next_state, None
        if count == before:
            return
        if self.keeps_prefixes:
            self.publish_pages(seq, min(cached, seq.finite_until) // self.size)
            if not self.plain:
                self._pass_checkpoints(seq, before, count)
        if self.windowed:
            self.slide_window(seq, self.window_before(count).start)

    def take_back(self, seq: SequenceState) -> None:
        """Undoes a tentative chunk's effect on the recurrent state."""
        if seq.next_state is not None:
            self.states.drop(seq.next_state)
            seq.next_state = None

    def release(self, seq: SequenceState) -> None:
        if seq not in self._holders:
            return
        if not seq.loading:
            self.keep_checkpoint(seq, seq.published)
        seq.loading = False
        if (latest := self._holders.pop(seq)) is not None:
            self._replaceable.discard(latest)
        self.take_back(seq)
        if seq.state is not None:
            self.states.drop(seq.state)
        self.slide_window(seq, len(seq.window_pages))
        seq.state, seq.window_pages, seq.window_start = None, [], 0
        self.pages.release(seq.pages)

    def forget_idle(self) -> None:
        for pool in (self.pages, self.windows, self.states):
            pool.forget_idle()

    def audit(self, sequences: Iterable[SequenceState]) -> None:
        listed = list(sequences)
        self.pages.audit(seq.pages for seq in listed)
        self.windows.audit(seq.window_pages[seq.window_start :] for seq in listed)
        self.states.audit({seq.state, seq.next_state} - {None} for seq in listed)  # type: ignore[misc]
        cached = self.pages.stamps.keys()
        assert cached >= {*self.windows, *self.states, *self._replaceable}
        assert not self.windowed or self._unreserved() >= 0

    def window_before(self, count: int) -> range:
        """The window pages that the positions after `count` pages can see."""
        return range(max(count - self._window_span, 0), count)

    def slide_window(self, seq: SequenceState, start: int) -> None:
        for index in range(seq.window_start, min(start, len(seq.window_pages))):
            self.windows.drop(seq.window_pages[index])
            seq.window_pages[index] = -1
        seq.window_start = start

    def publish_pages(self, seq: SequenceState, count: int) -> None:
        for index in range(seq.published, count):
            key = self.pages.key(seq.salt, seq.tokens, seq.pages, index)
            seq.pages[index] = self.pages.publish(key, seq.pages[index])
            seq.published = index + 1
        if self.plain and count:
            self.on_checkpoint(seq, count)

    def keep_checkpoint(self, seq: SequenceState, count: int) -> None:
        """Makes `count` pages resumable for as long as there is room, if that can still be done."""
        window = self.window_before(count)
        if self.plain or not 0 < count <= seq.published or window.start < seq.window_start:
            return
        if self.recurrent and seq.pages[count - 1] not in self.states:
            return
        self._replaceable.discard(seq.pages[count - 1])
        for index in window:
            seq.window_pages[index] = self.windows.publish(
                seq.pages[index], seq.window_pages[index]
            )
        self.on_checkpoint(seq, count)

    def plan_checkpoints(self, seq: SequenceState, matched: int) -> None:
        if self.plain or not self.keeps_prefixes:
            return
        # A conversation's next prompt can differ from this one in its last few tokens, as when the
        # template opens a reply with <think>, and leaves that out of earlier turns.
        last = (seq.prompt_length - (self.size + 1) // 2) // self.size
        # Where it parts from a cached prompt, others are likely to part too.
        seq.checkpoints = sorted(count for count in {matched, last} if count > seq.published)
        rough = (last - back for back in _PAGES_BACK)
        seq.rough_checkpoints = [count for count in rough if count > seq.published]

    def _pass_checkpoints(self, seq: SequenceState, before: int, count: int) -> None:
        for rough in seq.rough_checkpoints:
            if before <= rough < count:  # not worth cutting a chunk short for
                self.keep_checkpoint(seq, before if self.recurrent else rough)
        if seq.state is not None and seq.cached == seq.published * self.size:
            page, previous = seq.pages[count - 1], self._holders[seq]
            if previous in self._replaceable:
                self._replaceable.remove(previous)
                self.states.forget(previous)
            if page not in self.states:
                self._replaceable.add(page)
            seq.state, self._holders[seq] = self.states.publish(page, seq.state), page
        while seq.checkpoints and seq.checkpoints[0] <= count:
            self.keep_checkpoint(seq, seq.checkpoints.pop(0))

    def _forget_checkpoint(self, page: int) -> None:
        self.windows.forget(page)
        self.states.forget(page)

    def _reserved(self, seq: SequenceState) -> int:
        usual = min(self.pages.pages_for(seq.max_length), self._window_span + 1)
        return max(usual, len(seq.window_pages) - seq.window_start)

    def _unreserved(self) -> int:
        return self.windows.count - sum(map(self._reserved, self._holders))
