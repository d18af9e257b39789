"""Chooses each step's work. It sees only integers: tokens known, tokens cached, and pages.

Prompts are read first come, first served, with two exceptions, so that no client holds up another:
short prompts take turns with a long one, and tenants get equal shares of a full batch, as do the
clients of each. When pages run out, the youngest sequence waits and is recomputed.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Generic

from qiln.engine.memory.manager import MemoryManager
from qiln.engine.scheduling.prefill_cost import PrefillCost
from qiln.engine.scheduling.waiting import Shares, Waiting
from qiln.engine.sequence import T
from qiln.runner import Chunk, Limits

# While somebody watches a stream, prompts advance by this much a step, so that it stays smooth.
_PREFILL_BESIDE_STREAMS = 64
_ROW_TILE = 8  # a chunk that is cut short for its cost is a multiple of this
_LONG_STEPS = 2  # a prompt that needs more steps than this lets shorter ones pass
_MOST_STEPS_AHEAD = 4  # steps in a row that shorter prompts may take from a long one
_CROWD = 4  # this many running sequences of one client are a crowd
_BRIEF = 32  # a prompt with no more prefill than this may step past a crowd
_MOST_PASSES = 64  # how many may go ahead of a prompt that waits for memory


class Scheduler(Generic[T]):
    def __init__(
        self, limits: Limits, memory: MemoryManager, *, prefill_chunk: int, cost: PrefillCost
    ) -> None:
        self.memory = memory
        self.running: list[T] = []  # oldest first
        self.waiting: Waiting[T] = Waiting()
        self.preemptions = 0
        self._limits = limits
        self._prefill_chunk = min(prefill_chunk, limits.max_tokens)
        self._cost = cost
        self._owed = 0.0  # steps that shorter prompts have taken from the long one
        self._skipped_crowd = False

    def add(self, seq: T) -> None:
        self.waiting.add(seq)

    def remove(self, seq: T) -> None:
        if seq in self.waiting:
            self.waiting.remove(seq)
        elif seq in self.running:  # Ctrl-C can cancel a sequence that was never added
            self.running.remove(seq)
            self.memory.release(seq)

    def preempt(self, seq: T) -> None:
        self.remove(seq)
        self.waiting.add(seq, first=True)
        seq.work = None
        self.preemptions += 1

    def plan(self) -> dict[T, Chunk]:
        """A token of every sequence that is decoding, and then as much prefill as fits."""
        if self._limits.whole_inputs:
            return self._pack_whole_inputs()
        self._make_room()
        if self.waiting and self.memory.keeps_prefixes:
            self._even_out_shares()
        if alone := self._step_past_crowd():
            return alone
        chunk = self.memory.chunk
        step = {t: chunk(t, t.cached + 1) for t in self.running if len(t.tokens) - t.cached == 1}
        if len(step) == len(self.running) and not self.waiting:
            return step
        reading = [seq for seq in self.running if seq not in step]
        may_pass = reading and self._owed < 1 and self._is_long(reading[0])
        if may_pass and (spent := self._fill(step, self._passing(reading))):
            self._owed += max(spent, 1 / _MOST_STEPS_AHEAD)
            return step
        self._owed = 0.0
        self._fill(step, chain(reading, self._arrivals()))
        return step

    def audit(self) -> None:
        self.memory.audit(self.running)

    def _fill(self, step: dict[T, Chunk], sequences: Iterable[T]) -> float:
        """Adds prefill to a step that decodes, and returns the share of its budget that it took."""
        budget, decoding = self._prefill_chunk, len(step)
        if self._limits.ragged and any(seq.watched for seq in step):
            budget = min(budget, _PREFILL_BESIDE_STREAMS)
        attending = sum(self._cost.at(seq.cached) - 1 for seq in step)
        work = allowed = max(budget - attending, budget / 2)
        rows, remaining = min(self._limits.max_tokens - decoding, budget), iter(sequences)
        while rows > 0 and work >= min(_ROW_TILE, rows) / 2 and (seq := next(remaining, None)):
            if seq in self.memory.loading and not self._load(seq):
                return 1.0
            cost = self._cost.at(seq.cached, len(seq.tokens))
            count = min(len(seq.tokens) - seq.cached, rows)
            if count * cost > work + _ROW_TILE:
                affordable = int(work / cost)
                if not affordable and len(step) > decoding:
                    break
                count = affordable - affordable % _ROW_TILE or affordable or 1
            end = self.memory.reach(seq, seq.cached + count)
            if span := seq.prompt.two_way_span_cut_by(end):
                if span.start > seq.cached:
                    end = span.start
                elif len(step) > decoding:
                    break  # it will come first in a later step
                else:
                    end = span.end
                    if end - seq.cached > self._limits.max_tokens - decoding:
                        step.clear()  # those that decode skip a step, or it might never fit
            count = end - seq.cached
            step[seq] = self.memory.chunk(seq, end)
            rows, work = rows - count, work - count * cost
            if len(seq.tokens) - end > 2 * self.memory.size and self.memory.keeps_prefixes:
                break  # the next may share the rest of this prompt, and should find it cached
        return (allowed - work) / allowed

    def _load(self, seq: T) -> bool:
        """Returns whether it is ready to run."""
        if not self.memory.load_some(seq):
            self.preempt(seq)
            return False
        return seq not in self.memory.loading

    def _passing(self, reading: list[T]) -> Iterator[T]:
        """Those with much less to read than the oldest, shortest first."""
        alone = True
        for seq in self._shorter(reading[0], reading[1:]):
            if self._is_long(seq) and not alone:
                return
            if seq not in self.waiting or self._admit(seq):
                alone = False
                yield seq

    def _arrivals(self) -> Iterator[T]:
        while self.waiting and len(self.running) < self._limits.max_chunks:
            seq = self.waiting.next_up(Shares(self.running))
            if self._is_being_read(seq):
                return
            if self._admit(seq):
                yield seq
                continue
            shorter = self._shorter(seq, []) if seq.passed < _MOST_PASSES else []
            if not shorter or not self._admit(shorter[0]):
                return
            seq.passed += 1
            yield shorter[0]

    def _is_being_read(self, seq: T) -> bool:
        """Whether a sibling is on the next page that it needs, which the cache will then supply."""
        memory = self.memory
        siblings = [
            other
            for other in self.running
            if other.client is seq.client and other.adapter == seq.adapter
            if other.cached < other.prompt_length
            and not (other.prompt.spans or other.prompt.source)
        ]
        if not (siblings and memory.keeps_prefixes and memory.resumes_anywhere):
            return False
        end = (memory.find(seq)[1] + 1) * memory.size
        return end <= seq.wants_logits_from and any(
            other.cached < end and other.tokens[:end] == seq.tokens[:end] for other in siblings
        )

    def _shorter(self, than: T, running: list[T]) -> list[T]:
        has_place = len(self.running) < self._limits.max_chunks
        others = chain(running, self.waiting.near_front() if has_place else ())
        most = self._work(than) / 2
        return sorted((seq for seq in others if self._work(seq) < most), key=self._work)

    def _is_long(self, seq: T) -> bool:
        return self._work(seq) > _LONG_STEPS * self._prefill_chunk

    def _work(self, seq: T) -> float:
        if seq not in self.waiting:
            return self._cost.between(seq.cached, len(seq.tokens))
        if seq.work is None:
            start = self.memory.find(seq)[1] * self.memory.size
            seq.work = self._cost.between(start, len(seq.tokens))
        return seq.work

    def _step_past_crowd(self) -> dict[T, Chunk]:
        """A new client's brief prompt gets a step of its own, much quicker than a crowded one."""
        step: dict[T, Chunk] = {}
        crowded = _CROWD <= len(self.running) < self._limits.max_chunks and self._limits.ragged
        if crowded and self.waiting and not self._skipped_crowd:
            shares = Shares(self.running)
            seq = self.waiting.next_up(shares)
            is_new = not shares.clients[seq.client] and max(shares.clients.values()) >= _CROWD
            if is_new and self._work(seq) <= _BRIEF and self._admit(seq):
                self._fill(step, [seq])
        self._skipped_crowd = bool(step)
        return step

    def _even_out_shares(self) -> None:
        """Preempts a sequence of whoever has the most, if another waits with far fewer.

        The prefix cache keeps that sequence's work, so this costs little.
        """
        if len(self.running) < 2:
            return
        shares = Shares(self.running)
        seq, [(tenant, most)] = self.waiting.next_up(shares), shares.tenants.most_common(1)
        if most < shares.tenants[seq.tenant] + 2:
            tenant = seq.tenant
        rivals = (each for each in reversed(self.running) if each.tenant == tenant)
        rival = max(rivals, key=lambda each: shares.clients[each.client], default=seq)
        if tenant == seq.tenant and shares.clients[rival.client] < shares.clients[seq.client] + 2:
            return
        if len(self.running) < self._limits.max_chunks:
            found, usable = self.memory.find(seq)
            if self.memory.fits(seq, found[:usable]):
                return
        self.preempt(rival)

    def _make_room(self) -> None:
        pages = self.memory.pages
        for seq in pages.outgrown(self.running):
            while seq not in self.waiting and not pages.grow(seq, len(seq.tokens)):
                self.preempt(self.running[-1])

    def _admit(self, seq: T) -> bool:
        if len(self.running) == self._limits.max_chunks or not self.memory.admit(seq):
            return False
        self.waiting.remove(seq)
        self.running.append(seq)
        return True

    def _pack_whole_inputs(self) -> dict[T, Chunk]:
        """For a graph whose inputs cannot be split. Each request ends with its step."""
        step: dict[T, Chunk] = {}
        rows = self._prefill_chunk
        while self.waiting and len(step) < self._limits.max_chunks:
            seq = self.waiting.next_up(Shares())
            if (step and len(seq.tokens) > rows) or not self._admit(seq):
                break
            step[seq] = self.memory.chunk(seq, len(seq.tokens))
            rows -= len(seq.tokens)
        return step
