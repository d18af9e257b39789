"""Who runs where: requests are read off the event loop, and models take turns at the cores."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

_T = TypeVar("_T")
LARGE_BYTES = 128 * 1024


class Lanes:
    """Large jobs run one at a time, which bounds their memory and lets small ones pass."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(8, "qiln-request")
        self.large = ThreadPoolExecutor(1, "qiln-large-request")
        self.pictures = ThreadPoolExecutor(1, "qiln-pictures")

    async def run(
        self, size: int, work: Callable[[], _T], undo: Callable[[_T], None] | None = None
    ) -> _T:
        """`size` is in bytes. `undo` gets the result if nobody is left waiting for it."""
        return await run_in(self.large if size > LARGE_BYTES else self._small, work, undo)


async def run_in(
    lane: Executor, work: Callable[[], _T], undo: Callable[[_T], None] | None = None
) -> _T:
    future = lane.submit(copy_context().run, work)  # which holds the request's tenant
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo is not None and not future.cancel():
            future.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise


class Turns:
    """A lock that serves its waiters in order, so that a busy engine cannot take it straight back.

    One engine steps at a time, with all the cores, while the others' threads sleep.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._queue.append(me)
            self._changed.wait_for(lambda: self._queue[0] == me)

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()
