"""Makes the rows of spans. A request waits here, outside the batch, until it has them all.

A tower takes seconds, so it runs beside the steps, on one source at a time. Everything else here
belongs to the engine's thread.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from qiln.engine.requests.request import Request
from qiln.engine.source_runner import SourceRunner, rows_key
from qiln.errors import QilnError
from qiln.prompt import Source
from qiln.runner import Chunk, Floats

Start = Callable[[Callable[[], None]], None]  # runs some work, now or on another thread


@dataclass(eq=False, repr=False)
class _Need:
    missing: list[Source]
    rows: dict[Source, Floats] = field(default_factory=dict)


class SpanRows:
    def __init__(self, runner: SourceRunner) -> None:
        self.runner = runner
        self.start: Start = lambda work: work()
        self.waiting: dict[Request, _Need] = {}  # oldest first
        self.held: dict[Request, dict[Source, Floats]] = {}  # until it ends: it may be preempted
        self._making: str | None = None  # the key of the rows that are being made
        self._made: list[Floats | QilnError] = []
        self._turns: dict[object, int] = {}  # when each tenant and client was last served
        self._clock = count(1)

    @property
    def is_working(self) -> bool:
        return self._making is not None and not self._made

    def hold_back(self, request: Request, cached: int) -> bool:
        """Whether it must wait. Spans that end within its `cached` tokens need no rows."""
        rows = self.held.pop(request, {})
        needed = (span.source for span in request.prompt.spans if span.end > cached)
        missing = [each for each in dict.fromkeys(needed) if each and each not in rows]
        if missing:
            self.waiting[request] = _Need(missing, rows)
        else:
            self.held[request] = rows
        return bool(missing)

    def advance(self) -> list[tuple[Request, QilnError | None]]:
        """Starts on the next rows. Returns the requests that wait no longer, and any errors."""
        done = []
        while not self.is_working and (self._made or self.waiting):
            if self._made:
                done += self._hand_out(self._made.pop())
            else:
                self._start_next()
        return done

    def add_to(self, chunk: Chunk, request: Request) -> Chunk | None:
        """None if it needs rows that were skipped for a prefix that has since been evicted."""
        end, rows = chunk.start + len(chunk.tokens), self.held[request]
        for span in request.prompt.spans:
            if span.start < end and span.end > chunk.start and span.source not in (None, *rows):
                return None
        return replace(chunk, inputs=request.prompt.inputs(chunk.start, end, rows))

    def forget(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self.held.pop(request, None)

    def _start_next(self) -> None:
        """Tenants take turns, as do the clients of each, and a client's requests go in order."""
        askers = (asker for each in self.waiting for asker in (each.tenant, each.client))
        turns = self._turns = {asker: self._turns.get(asker, 0) for asker in askers}
        request = min(self.waiting, key=lambda each: (turns[each.tenant], turns[each.client]))
        turns[request.tenant] = turns[request.client] = next(self._clock)
        source, adapter = self.waiting[request].missing[0], request.lease
        key = self._making = rows_key(source, request)
        if (rows := self.runner.recall(key)) is not None:
            self._made.append(rows)
        else:
            self.start(lambda: self._made.append(self.runner.make(key, source, adapter)))

    def _hand_out(self, made: Floats | QilnError) -> list[tuple[Request, QilnError | None]]:
        """To every request that needs the same rows next."""
        done: list[tuple[Request, QilnError | None]] = []
        key, self._making = self._making, None
        for request, need in list(self.waiting.items()):
            if rows_key(need.missing[0], request) != key:
                continue
            if isinstance(made, QilnError):
                done.append((request, made))
                del self.waiting[request]
                continue
            need.rows[need.missing.pop(0)] = made
            if not need.missing:
                done.append((request, None))
                self.held[request] = self.waiting.pop(request).rows
        return done
