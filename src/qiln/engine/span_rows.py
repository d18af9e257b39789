"""Makes the rows of spans, and an encoder's memory. A request waits here until it has them all.

A tower or an encoder takes seconds, so it runs beside the steps, on one source at a time.
Everything else here belongs to the engine's thread.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from qiln.engine.memory.sources import SourceMemory
from qiln.engine.requests.request import Request
from qiln.engine.source_runner import SourceRunner, rows_key
from qiln.errors import QilnError
from qiln.prompt import Made, Source
from qiln.runner import Chunk, SourceKv

Start = Callable[[Callable[[], None]], None]  # runs some work, now or on another thread


@dataclass(eq=False, repr=False)
class _Need:
    missing: list[Source]
    rows: dict[Source, Made] = field(default_factory=dict)


class SpanRows:
    def __init__(self, runner: SourceRunner, batch: int = 1) -> None:
        self.runner, self.memory = runner, SourceMemory(batch)
        self.start: Start = lambda work: work()
        self.waiting: dict[Request, _Need] = {}  # oldest first
        self.held: dict[Request, dict[Source, Made]] = {}  # until it ends: it may be preempted
        self._making: str | None = None  # the key of the rows that are being made
        self._asker: Request | None = None  # for whom they are
        self._made: list[Made | QilnError] = []
        self._turns: dict[object, int] = {}  # when each tenant and client was last served
        self._clock = count(1)

    @property
    def is_working(self) -> bool:
        return self._making is not None and not self._made

    @property
    def can_advance(self) -> bool:
        if self._made or self.is_working or not self.waiting:
            return bool(self._made)
        made = (each for rows in self.held.values() for each in rows.values())
        return not self.memory.is_full(each for each in made if isinstance(each, SourceKv))

    def gathers(self, ready: Iterable[Request]) -> bool:
        """Whether these should wait for the encoder, which then has the cores to itself.

        A step reads all the decoder's weights, so one client's sources are best decoded together.
        """
        asker = self._asker
        if not (self.is_working and asker and asker.prompt.source):
            return False
        return all(each.client is asker.client and not each.watched for each in ready)

    def hold_back(self, request: Request, cached: int) -> bool:
        """Whether it must wait. Spans that end within its `cached` tokens need no rows."""
        rows = self.held.pop(request, {})
        needed = [span.source for span in request.prompt.spans if span.end > cached]
        if source := request.prompt.source:
            needed.append(source)
            if memory := self.memory.recall(key := rows_key(source, request)):
                self.memory.keep(key, source, memory)
                rows[source] = memory
        missing = [each for each in dict.fromkeys(needed) if each and each not in rows]
        if missing:
            self.waiting[request] = _Need(missing, rows)
        else:
            self.held[request] = rows
        return bool(missing)

    def advance(self) -> list[tuple[Request, QilnError | None]]:
        """Starts on the next rows. Returns the requests that wait no longer, and any errors."""
        done = []
        while self.can_advance:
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
        return request.prompt.complete(chunk, rows)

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
        self._asker = request
        if (rows := self.runner.recall(key)) is not None:
            self._made.append(rows)
        else:
            self.start(lambda: self._made.append(self.runner.make(key, source, adapter)))

    def _hand_out(self, made: Made | QilnError) -> list[tuple[Request, QilnError | None]]:
        """To every request that needs the same rows next."""
        done: list[tuple[Request, QilnError | None]] = []
        key, self._making, self._asker = self._making, None, None
        for request, need in list(self.waiting.items()):
            if rows_key(need.missing[0], request) != key:
                continue
            if isinstance(made, QilnError):
                done.append((request, made))
                del self.waiting[request]
                continue
            if key and isinstance(made, SourceKv):
                self.memory.keep(key, need.missing[0], made)
            need.rows[need.missing.pop(0)] = made
            if not need.missing:
                done.append((request, None))
                self.held[request] = self.waiting.pop(request).rows
        return done
