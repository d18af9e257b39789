"""The thread that steps the batcher, and the only way in from other threads.

Callers never touch the scheduler: they post commands. So Ctrl-C, which lands in a caller, cannot
leave it half changed, and a finalizer may cancel a request without taking a lock.
"""

import os
import threading
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from queue import SimpleQueue
from time import perf_counter

from qiln.engine.batcher import Batcher, Events
from qiln.engine.generation import CLOSED, FORKED, Generation, deliver
from qiln.engine.requests.request import Request
from qiln.engine.results import Piece, Stats
from qiln.errors import EngineError

# Closing waits for these threads, and the collector may close a model on any of them.
_OWN_THREADS = "qiln-engine", "qiln-spans", "qiln-prefixes"


class Worker:
    def __init__(self, batcher: Batcher, release: Callable[[], None]) -> None:
        """`release` is the thread's last act, once it is closed."""
        self._batcher = batcher
        self._release = release
        self._closing = False
        self.turn: AbstractContextManager[object] = nullcontext()  # entered for each step
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unfinished: dict[Request, Generation] = {}
        self._error: str | None = None
        self._cause: BaseException | None = None
        self._step_began: float | None = None
        self._step_seconds = 0.0
        self._pid = os.getpid()
        if batcher.spans:
            batcher.spans.start = self._start_beside
        self._thread = threading.Thread(target=self._serve, name="qiln-engine", daemon=True)
        self._thread.start()

    def check_alive(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(FORKED)
        if self._error:
            raise self._failure()

    def post(self, command: Callable[[], None]) -> None:
        """Runs `command` on the engine's thread, between steps."""
        self._commands.put(command)

    def submit(
        self, requests: Sequence[Request], owner: object, into: MutableSequence[Generation]
    ) -> None:
        """Starts the requests together. They join `into` first, so Ctrl-C cannot orphan them."""
        self.check_alive()
        generations = {
            request: Generation(
                request.prompt.text_ids, partial(self.post, partial(self._cancel, request)), owner
            )
            for request in requests
        }
        for request, generation in generations.items():
            request.unread = generation.unread
        into.extend(generations.values())
        self._unfinished.update(generations)
        self.post(partial(self._add, requests))
        self.check_alive()  # had the thread ended meanwhile, nobody would answer them

    def stats(self) -> Stats:
        scheduler, began = self._batcher.scheduler, self._step_began
        running = len(scheduler.running)
        return Stats(
            running=running,
            waiting=max(len(self._unfinished) - running, 0),
            free_pages=self._batcher.memory.pages.slots.available,
            total_pages=self._batcher.memory.pages.slots.count,
            touched_pages=self._batcher.memory.pages.slots.touched,
            preemptions=scheduler.preemptions,
            step_seconds=self._step_seconds,
            stalled_seconds=perf_counter() - began if began else 0.0,
            error=self._error if os.getpid() == self._pid else FORKED,
            **asdict(self._batcher.counts),
        )

    def close(self) -> None:
        """Waits for the step in progress. Unfinished requests fail."""
        if os.getpid() != self._pid:
            return
        self._error = self._error or CLOSED
        self._closing = True
        self.post(lambda: None)
        if threading.current_thread().name not in _OWN_THREADS:
            self._thread.join()

    def _start_beside(self, work: Callable[[], None]) -> None:
        def run() -> None:
            work()
            self.post(lambda: None)  # wakes the engine, which may have nothing else to do

        threading.Thread(target=run, name="qiln-spans", daemon=True).start()

    def _serve(self) -> None:
        try:
            while not self._closing:
                if self._batcher.busy and self._commands.empty():
                    self._step()
                else:
                    self._commands.get()()
        except BaseException as error:
            self._cause = error
            self._error = f"the engine has failed ({error!r}); make a new LLM"
        self._step_began = None
        failed = list(self._unfinished)
        deliver([(self._unfinished.pop(request), self._failure()) for request in failed])
        while not self._closing:  # the owner may still be using the runner
            self._commands.get()
        self._release()

    def _step(self) -> None:
        with self.turn:
            self._step_began = began = perf_counter()
            events = self._batcher.step()
            self._step_began, self._step_seconds = None, perf_counter() - began
        self._deliver(events)

    def _add(self, requests: Sequence[Request]) -> None:
        self._deliver([event for request in requests for event in self._batcher.add(request)])

    def _cancel(self, request: Request) -> None:
        if request in self._unfinished:
            self._deliver(self._batcher.cancel(request))

    def _deliver(self, events: Events) -> None:
        addressed = []
        for request, event in events:
            addressed.append((self._unfinished[request], event))
            if not isinstance(event, Piece) or event.result:
                del self._unfinished[request]
        deliver(addressed)

    def _failure(self) -> EngineError:
        error = EngineError(self._error)
        error.__cause__ = self._cause
        return error
