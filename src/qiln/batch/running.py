"""Answers prompts in order, in constant memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import Queue
from time import monotonic, sleep
from typing import Protocol

from qiln.batch import pictures
from qiln.batch.entry import BadLine, Entry, Item
from qiln.batch.records import Outcome
from qiln.chat.conversation import can_chat
from qiln.engine.generation import Generation
from qiln.errors import EngineError, QilnError, RequestError, UnsupportedError
from qiln.llm.model import LLM
from qiln.llm.requests import BATCHES_AHEAD

SaveEarly = Callable[[Item, Outcome], None]
Outcomes = Iterator[tuple[Item, Outcome]]
# What a command does with a model. It can be pickled, so that Ray's workers do the same.
Answer = Callable[[LLM, Iterable[Item], SaveEarly | None], Outcomes]

_LONGEST_SLEEP = 0.05  # how long a result that has finished early may stay off the disk


def answer_in_order(
    llm: LLM,
    items: Iterable[Item],
    save_early: SaveEarly | None = None,
    *,
    system: str | None = None,
    needs_sight: bool = False,
) -> Outcomes:
    if needs_sight:
        require_sight(llm)

    def start(entry: Entry) -> Generation:
        prompt = entry.as_prompt(system, can_chat(llm.tokenizer_for(entry.adapter)))
        return llm.submit(prompt, entry.sampling, entry.adapter)

    return in_order(items, start, BATCHES_AHEAD * llm.limits.max_chunks, save_early)


def no_outcomes(items: Iterable[Item]) -> Outcomes:
    """For a batch that `is_answered`, with no model. Its output must still see the rows go by."""
    for item in items:
        raise AssertionError(f"line {item.line} has no result")
    yield from ()


def require_sight(llm: LLM) -> None:
    """Fails the run, where each row would otherwise fail in the same words."""
    if llm.info.pictures is None:
        raise UnsupportedError(
            f"the input has pictures, but {llm.info.name} takes none, as "
            f"{llm.info.no_pictures or 'it has no vision tower'}; choose a model that sees"
        )


class Running(Protocol):
    """The part of a `Generation` that is needed here."""

    @property
    def unread(self) -> Callable[[], int]: ...

    def result(self) -> Outcome: ...


@dataclass
class _Started:
    item: Item
    generation: Running | None = None  # until its outcome has been taken
    outcome: Outcome = None

    def is_running(self) -> bool:
        return self.generation is not None and not self.generation.unread()

    def finish(self) -> Outcome:
        try:
            if self.generation is not None:
                self.outcome = self.generation.result()
        except EngineError:
            raise  # this fails the run, and not just one line
        except QilnError as error:
            self.outcome = error
        self.generation = None
        return self.outcome


def in_order(
    items: Iterable[Item],
    start: Callable[[Entry], Running],
    ahead: int,
    save_early: SaveEarly | None,
) -> Outcomes:
    """A thread reads ahead, so a result is written even while a pipe has no next line yet.

    `save_early` is given each outcome that is ready while an earlier one is not.
    """
    started: Queue[_Started | Exception | None] = Queue(ahead)
    room_for_pictures = threading.Semaphore(pictures.ROWS_AHEAD)

    def begin(item: Item) -> _Started:
        if isinstance(item, BadLine):
            return _Started(item, outcome=RequestError(item.problem))
        try:
            return _Started(item, start(item))
        except QilnError as error:
            return _Started(item, outcome=error)

    def read_ahead() -> None:
        try:
            for item in items:
                if pictures.has_pictures(item):
                    room_for_pictures.acquire()
                started.put(begin(item))
            started.put(None)
        except Exception as error:
            started.put(error)

    threading.Thread(target=read_ahead, name="qiln-prompts", daemon=True).start()
    while (first := started.get()) is not None:
        if isinstance(first, Exception):
            raise first
        began = monotonic()
        while save_early and first.is_running():
            with started.mutex:
                later = [each for each in started.queue if isinstance(each, _Started)]
            for each in later:
                if each.generation and not each.is_running():
                    save_early(each.item, each.finish())
            sleep(min(_LONGEST_SLEEP, 0.005 + (monotonic() - began) / 4))
        yield first.item, first.finish()
        if pictures.has_pictures(first.item):
            room_for_pictures.release()
