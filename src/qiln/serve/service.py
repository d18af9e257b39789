"""What the endpoints share: the engine, its models' names, its queue and its health."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from qiln.chat.conversation import Conversations
from qiln.errors import OptionError
from qiln.llm import LLM
from qiln.serve.errors import ApiError
from qiln.serve.metrics import Metrics
from qiln.serve.protocol import JsonObject
from qiln.serve.settings import ServerSettings
from qiln.tokenizer.spelling import Spelling


def check_engine(llm: LLM, settings: ServerSettings) -> None:
    stats = llm.stats()
    if stats.error is not None:
        raise ApiError(503, f"The engine has stopped: {stats.error}.", code="engine_dead")
    if stats.stalled_seconds > settings.stall_seconds:
        message = f"The engine has been in one step for {stats.stalled_seconds:.0f} seconds."
        raise ApiError(503, message, code="engine_stuck")


class Service:
    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.name = settings.served_model_name or llm.info.name
        if self.name in llm.adapters:
            raise OptionError(f"an adapter has the model's name, {self.name!r}; rename one")
        self.capacity = llm.limits.max_chunks + settings.max_queue
        self.spelling = Spelling(llm.tokenizer)
        self.conversations = Conversations(llm.tokenizer)
        self.metrics = Metrics(llm)
        self._admitted = 0  # touched only on the event loop
        self._started = int(time.time())

    def adapter_for(self, model: str | None) -> str | None:
        if model is None or model == self.name:
            return None
        if model not in self.llm.adapters:
            message = f"There is no model {model!r}. Ask for {self.name!r}, or see /v1/models."
            raise ApiError(404, message, param="model", code="model_not_found")
        return model

    def model_card(self, adapter: str | None) -> JsonObject:
        return {
            "id": self.name if adapter is None else adapter,
            "object": "model",
            "created": self._started,
            "owned_by": "qiln",
            "parent": None if adapter is None else self.name,
            "max_model_len": self.llm.ctx_len,
        }

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """Holds places in the queue, from before any work is spent on a request to its end."""
        if sequences > self.capacity:
            message = (
                f"The request asks for {sequences} completions, and the server holds "
                f"{self.capacity} at most. Split it."
            )
            raise ApiError(400, message, param="n")
        check_engine(self.llm, self.settings)
        if self._admitted + sequences > self.capacity:
            message = f"The server is full: it holds {self.capacity} completions. Try again soon."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
