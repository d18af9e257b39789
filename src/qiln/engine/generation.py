"""The caller's end of a request."""

import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from qiln.engine.batcher import Event
from qiln.engine.results import Piece, Result
from qiln.errors import EngineError, QilnError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

CLOSED = "this LLM is closed; make a new one"
FORKED = (
    "this LLM belongs to the parent process, and cannot be used after a fork; "
    "make a new LLM in the child, which starts warm and shares the weights' memory"
)
# A Ctrl-C that comes just before a wait begins, or lands on another thread, does not end the wait.
_SIGNAL_POLL_SECONDS = 0.2


class Generation:
    """A submitted request. One consumer reads it: with `for`, `async for`, or for its result."""

    def __init__(
        self, prompt_ids: Sequence[int], cancel: Callable[[], None], owner: object
    ) -> None:
        self._prompt_ids = prompt_ids  # shared with the request, and with its sibling choices
        self._cancel = cancel
        self._owner = owner  # an LLM that is collected closes, so this keeps it alive
        self._pid = os.getpid()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self.unread = self._events.qsize
        self._waiter: Future[None] | None = None
        self._outcome: Result | QilnError | None = None

    @cached_property
    def prompt_ids(self) -> list[int]:
        return list(self._prompt_ids)

    def cancel(self) -> None:
        """Ends the request at the next step, as "cancelled". Safe at any time, from any thread."""
        if self._outcome is None:
            self._cancel()

    def result(self) -> Result:
        for _ in self:
            pass
        return self._final_result()

    async def aresult(self) -> Result:
        async for _ in self:
            pass
        return self._final_result()

    def __iter__(self) -> Iterator[Piece]:
        while self._unfinished():
            try:
                event = self._events.get(timeout=_SIGNAL_POLL_SECONDS)
            except Empty:
                continue
            yield self._read(event)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        import asyncio

        while self._unfinished():
            if not self._events.empty():
                yield self._read(self._events.get())
                continue
            self._waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                if self._events.empty():  # else it came before the engine could see the waiter
                    await waiter
            finally:
                self._waiter = None

    def _unfinished(self) -> bool:
        if self._outcome is None and os.getpid() != self._pid:
            raise EngineError(FORKED)
        return self._outcome is None

    def _read(self, event: Event) -> Piece:
        if isinstance(event, QilnError):
            self._outcome = event
            raise event
        self._outcome = event.result
        return event

    def _final_result(self) -> Result:
        if isinstance(self._outcome, QilnError):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome


@contextmanager
def cancelling() -> Iterator[deque[Generation]]:
    """Whatever is in the deque when the block ends, however it ends, is cancelled."""
    generations: deque[Generation] = deque()
    try:
        yield generations
    finally:
        for generation in reversed(generations):  # so that none starts in a freed place
            generation.cancel()


def deliver(events: Iterable[tuple[Generation, Event]]) -> None:
    """Hands over a step's events, waking each event loop once."""
    waiters: dict[AbstractEventLoop, list[Future[None]]] = {}
    for generation, event in events:
        generation._events.put(event)
        if waiter := generation._waiter:
            waiters.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in waiters.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_wake, futures)


def _wake(futures: list["Future[None]"]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
