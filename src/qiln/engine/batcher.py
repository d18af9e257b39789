"""One step in three moves: choose, run, record. No threads here."""

from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING

from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import Request
from qiln.engine.results import Piece
from qiln.engine.scheduling.prefill_cost import PrefillCost
from qiln.engine.scheduling.scheduler import Scheduler
from qiln.errors import CapacityError, QilnError, RequestError
from qiln.runner import Chunk, Runner

if TYPE_CHECKING:
    from qiln.engine.span_rows import SpanRows
    from qiln.engine.speculation.speculator import Speculator

Event = Piece | QilnError  # a piece with a result, or an error, is a request's last
Events = list[tuple[Request, Event]]


@dataclass(slots=True, eq=False, repr=False)
class Counts:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0


class Batcher:
    def __init__(
        self,
        runner: Runner,
        *,
        prefill_chunk: int | None = None,
        prefill_cost: PrefillCost | None = None,
        memory: MemoryManager | None = None,
        speculator: "Speculator | None" = None,
        spans: "SpanRows | None" = None,
        repeatable: bool = True,
    ) -> None:
        """Without `memory`, no prefix is kept. Without `spans`, no prompt may have a source.

        Steps are not `repeatable` if the runner changes a recurrent state that it keeps to itself.
        """
        limits = runner.limits
        self.memory = memory or MemoryManager(limits)
        self.scheduler: Scheduler[Request] = Scheduler(
            limits,
            self.memory,
            prefill_chunk=prefill_chunk or limits.max_tokens,
            cost=prefill_cost or PrefillCost(),
        )
        self.counts = Counts()
        self.spans = spans
        self._runner = runner
        self._repeatable = repeatable
        self._speculator = speculator

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do. It has not while all wait for a tower."""
        if self.spans and self.spans.can_advance:
            return True
        return bool(self.scheduler.running or self.scheduler.waiting) and not self._gathering

    @property
    def _gathering(self) -> bool:
        ready = chain(self.scheduler.running, self.scheduler.waiting)
        return self.spans is not None and self.spans.gathers(ready)

    def add(self, request: Request) -> Events:
        spans = None if request.prompt.is_plain else self.spans
        if not (
            spans and spans.hold_back(request, self.memory.find(request)[1] * self.memory.size)
        ):
            self.scheduler.add(request)
        return self._report(request)  # it may have no room for even one token

    def cancel(self, request: Request) -> Events:
        request.finish_reason = "cancelled"
        return self._report(request)

    def forget_idle(self) -> None:
        self.memory.forget_idle()
        if self.spans:
            self.spans.runner.forget()
            self.spans.memory.forget_idle()

    def step(self) -> Events:
        failed = self._take_ready(self.spans) if self.spans else []
        if self.spans and self._gathering:
            return failed
        step = self.scheduler.plan()  # empty while a prefix is being read from disk
        has_spans = False
        for request in step:
            if request.started is None:
                self._note_arrival(request)
            if not request.prompt.is_plain:
                has_spans = True
        speculator = self._speculator
        rows = speculator.add_drafts(step, self.memory) if speculator and step else 0
        whole = not has_spans or self._add_span_inputs(step)
        events: Events = []
        if step:
            self.counts.steps += 1
            if speculator:
                speculator.prepare(step)
            if speculator and rows and whole:
                began = perf_counter()
                events = self._run(step)
                speculator.cost.note(rows, perf_counter() - began)
            else:
                events = self._run(step)
        return failed + events if failed else events

    def _note_arrival(self, request: Request) -> None:
        request.started, request.reused = perf_counter(), request.cached
        self.counts.prompt_tokens += len(request.prompt.text_ids)
        self.counts.cached_tokens += request.cached

    def _take_ready(self, spans: "SpanRows") -> Events:
        events = []
        for request, error in spans.advance():
            if error:
                events += self._fail(request, error)
                continue
            request.take_rows(spans.held[request])
            if request.finish_reason:
                events += self._report(request)
            else:
                self.scheduler.add(request)
        return events

    def _add_span_inputs(self, step: dict[Request, Chunk]) -> bool:
        """Returns whether all stay in the step. One that lacks rows goes back to wait for them."""
        count = len(step)
        for request, chunk in [each for each in step.items() if not each[0].prompt.is_plain]:
            if self.spans is None:
                step[request] = request.prompt.complete(chunk, {})
            elif complete := self.spans.add_to(chunk, request):
                aligned = request.taps is not None and request.taps.alignment
                step[request] = replace(complete, aligned=True) if aligned else complete
            else:
                del step[request]
                self.scheduler.remove(request)
                request.work = None
                self.spans.hold_back(request, 0)
        return len(step) == count

    def _run(self, step: dict[Request, Chunk]) -> Events:
        try:
            result = self._runner.step(list(step.values()))
        except (ValueError, MemoryError, CapacityError) as error:
            if len(step) > 1 and self._repeatable:
                # Finds the request at fault, and spares the others.
                return [event for key in step for event in self._retry(key, step[key])]
            kind = RequestError if isinstance(error, ValueError) else CapacityError
            reason = f"the request could not be run: {error!r}"
            return [event for request in step for event in self._fail(request, kind(reason))]
        events, row = [], 0
        rows, *_ = result.outputs.values()  # the graph's result comes first
        for (request, chunk), non_finite in zip(step.items(), result.first_non_finite, strict=True):
            end = chunk.start + len(chunk.tokens)
            known = len(request.tokens)
            try:
                cached = request.record(chunk, rows[row : row + chunk.wanted])
            except QilnError as error:
                events += self._fail(request, error)
            else:
                if chunk.aligned and chunk.source and request.taps:
                    first = end - chunk.wanted
                    weights = result.outputs["alignment"][row : row + max(cached - first, 0)]
                    request.taps.note_weights(first, weights, chunk.source.length)
                if non_finite is not None and non_finite < cached:
                    self.memory.note_non_finite(request, non_finite)
                self.memory.advance(request, cached, end, chunk.settled)
                if self._speculator:
                    self._speculator.observe(request, chunk, cached)
                self.counts.generated_tokens += len(request.tokens) - known
                if (drafted := end - known) > 0:
                    self.counts.drafted_tokens += drafted
                    self.counts.accepted_tokens += cached - known
                events += self._report(request)
            row += chunk.wanted
        return events

    def _retry(self, request: Request, chunk: Chunk) -> Events:
        if self.memory.overwrites(request):
            # The failed step may have changed its state, so it goes back to a resume point.
            request.repeatable = True
            self.scheduler.preempt(request)
            return []
        return self._run({request: chunk})

    def _report(self, request: Request) -> Events:
        if request.finish_reason:
            self._retire(request)
        piece = request.take_piece()
        return [(request, piece)] if piece else []

    def _fail(self, request: Request, error: QilnError) -> Events:
        self._retire(request)
        return [(request, error.with_traceback(None))]

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.lease = None
        if self.spans:
            self.spans.forget(request)
        if self._speculator:
            self._speculator.forget(request)
