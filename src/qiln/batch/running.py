"""Answers prompts in order, in constant memory."""

import threading
from collections.abc import Iterable, Iterator
from queue import Queue

from qiln.batch.output import Item, Outcome
from qiln.batch.prompts import BadLine
from qiln.chat.conversation import can_chat, templated
from qiln.engine.generation import Generation
from qiln.errors import EngineError, QilnError, RequestError
from qiln.llm.model import BATCHES_AHEAD, LLM


def answer_in_order(
    llm: LLM, system: str | None, items: Iterable[Item]
) -> Iterator[tuple[Item, Outcome]]:
    """A thread reads ahead, so a result is written even while a pipe has no next line yet."""
    started: Queue[tuple[Item, Generation | QilnError] | Exception | None]
    started = Queue(BATCHES_AHEAD * llm.limits.max_chunks)
    has_template = can_chat(llm.tokenizer)

    def start(item: Item) -> Generation | QilnError:
        if isinstance(item, BadLine):
            return RequestError(item.problem)
        try:
            prompt = templated(item.prompt, item.raw, system, has_template)
            return llm.submit(prompt, item.sampling, item.adapter)
        except QilnError as error:
            return error

    def read_ahead() -> None:
        try:
            for item in items:
                started.put((item, start(item)))
            started.put(None)
        except Exception as error:
            started.put(error)

    threading.Thread(target=read_ahead, name="qiln-prompts", daemon=True).start()
    while (next_up := started.get()) is not None:
        if isinstance(next_up, Exception):
            raise next_up
        yield next_up[0], _wait(next_up[1])


def _wait(started: Generation | QilnError) -> Outcome:
    try:
        if isinstance(started, QilnError):
            raise started
        return started.result()
    except EngineError:
        raise  # no fault of this line's
    except QilnError as error:
        return error
