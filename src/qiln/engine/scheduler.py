"""Chooses each step's work. It sees only integers: tokens known, tokens cached, and pages."""

from collections import OrderedDict
from typing import Generic, TypeVar

from qiln.engine.pages import PagePool
from qiln.runner import BASE_MODEL, Chunk, Limits

# While somebody watches a stream, prompts advance by this much a step, so that it stays smooth.
_PREFILL_BESIDE_STREAMS = 64


class SequenceState:
    """A token sequence's progress through the model."""

    def __init__(
        self,
        prompt: list[int],
        max_length: int,
        *,
        adapter: int = BASE_MODEL,
        salt: str = "",
        all_logits: bool = False,
    ) -> None:
        self.tokens = prompt
        self.max_length = max_length
        self.adapter = adapter
        self.salt = salt  # KV is shared only between sequences of the same salt
        self.client: object = self  # the batch is shared fairly between clients
        self.cached = 0  # tokens whose KV is in `pages`
        self.pages: list[int] = []
        self.published = 0  # pages that are in the prefix cache
        self.wants_logits_from = 0 if all_logits else len(prompt) - 1
        self.reused: int | None = None  # what the prefix cache supplied at first admission

    @property
    def watched(self) -> bool:
        """Somebody is reading its tokens as they come."""
        return False

    def chunk(self, count: int) -> Chunk:
        start, end = self.cached, self.cached + count
        logits = max(end - self.wants_logits_from, 0)
        return Chunk(self.tokens[start:end], start, self.pages, self.adapter, logits)


T = TypeVar("T", bound=SequenceState)


class Scheduler(Generic[T]):
    """First come, first served. When pages run out, the youngest waits and is recomputed."""

    def __init__(
        self, limits: Limits, pool: PagePool, *, prefill_chunk: int, prefix_cache: bool
    ) -> None:
        self.pool = pool
        self.running: list[T] = []  # oldest first
        self.waiting: OrderedDict[T, None] = OrderedDict()
        self.preemptions = 0
        self._limits = limits
        self._prefill_chunk = prefill_chunk
        self._prefix_cache = prefix_cache

    def add(self, seq: T) -> None:
        self.waiting[seq] = None

    def remove(self, seq: T) -> None:
        if seq in self.waiting:
            del self.waiting[seq]
        elif seq in self.running:  # Ctrl-C can cancel a sequence that was never added
            self.running.remove(seq)
            self.pool.release(seq.pages)

    def plan(self) -> dict[T, Chunk]:
        """A token of every sequence that is decoding, and then as much prefill as fits."""
        self._make_room()
        step = {t: t.chunk(1) for t in self.running if len(t.tokens) - t.cached == 1}
        if len(step) == len(self.running) and not self.waiting:
            return step
        budget = min(self._limits.max_tokens - len(step), self._prefill_chunk)
        if self._limits.ragged and any(seq.watched for seq in step):
            budget = min(budget, _PREFILL_BESIDE_STREAMS)
        prefilling = (seq for seq in tuple(self.running) if seq not in step)
        while budget > 0 and (seq := next(prefilling, None) or self._admit()):
            count = min(len(seq.tokens) - seq.cached, budget)
            step[seq] = seq.chunk(count)
            budget -= count
        return step

    def advance(self, seq: T, cached: int) -> None:
        """Records that the KV of `seq.tokens[:cached]` has been written."""
        seq.cached = cached
        seq.wants_logits_from = max(seq.wants_logits_from, cached)
        while self._prefix_cache and seq.published < cached // self.pool.size:
            self.pool.publish(seq.salt, seq.tokens, seq.pages, seq.published)
            seq.published += 1

    def audit(self) -> None:
        self.pool.audit(seq.pages for seq in (*self.running, *self.waiting))

    def _make_room(self) -> None:
        size = self.pool.size
        for seq in [s for s in self.running if len(s.tokens) > len(s.pages) * size]:
            while seq not in self.waiting and not self.pool.grow(seq.pages, len(seq.tokens)):
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        seq = self.running.pop()
        self.pool.release(seq.pages)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)
        self.preemptions += 1

    def _admit(self) -> T | None:
        if not self.waiting or len(self.running) == self._limits.max_chunks:
            return None
        seq, pool = next(iter(self.waiting)), self.pool
        found = pool.find(seq.salt, seq.tokens, seq.wants_logits_from)
        needed = pool.pages_for(len(seq.tokens)) - len(found) + pool.count_idle(found)
        # Without a spare page for each growing sequence, the newcomer would soon be preempted.
        spare = sum(other.max_length > len(other.pages) * pool.size for other in self.running)
        if needed + spare > pool.available:
            return None
        for page in found:
            pool.share(page)
        seq.pages, seq.published, seq.cached = (found, len(found), len(found) * pool.size)
        pool.grow(seq.pages, len(seq.tokens))
        if seq.reused is None:
            seq.reused = seq.cached
        del self.waiting[seq]
        self.running.append(seq)
        return seq
