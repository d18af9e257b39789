"""What the routes share: the models, their names, their queues and their health."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qiln.chat.conversation import Chat
from qiln.errors import OptionError
from qiln.llm import LLM
from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError
from qiln.serve.metrics import Metrics
from qiln.serve.settings import ServerSettings
from qiln.serve.threads import Lanes, Turns
from qiln.tokenizer.tokenizer import Tokenizer

Models = LLM | Sequence[LLM] | Mapping[str, LLM]
MOST_PICTURES_HELD = 200


def check_engine(llm: LLM, settings: ServerSettings) -> None:
    stats = llm.stats()
    if stats.error is not None:
        raise ApiError(503, f"The engine has stopped: {stats.error}.", code="engine_dead")
    if stats.stalled_seconds > settings.stall_seconds:
        message = f"The engine has been in one step for {stats.stalled_seconds:.0f} seconds."
        raise ApiError(503, message, code="engine_stuck")


def name_models(models: Models, settings: ServerSettings) -> dict[str, LLM]:
    """`served_model_name` is the first one's."""
    if isinstance(models, Mapping):
        named = list(models.items())
    else:
        named = [(m.info.name, m) for m in (models if isinstance(models, Sequence) else [models])]
    if not named:
        raise OptionError("a server needs at least one model")
    named[0] = (settings.served_model_name or named[0][0], named[0][1])
    names = [name for own, llm in named for name in (own, *llm.adapters)]
    for name in names:
        if names.count(name) > 1:
            raise OptionError(f"two models or adapters have the name {name!r}; rename one")
    return dict(named)


class Model:
    """An engine, with a queue of its own."""

    def __init__(self, name: str, llm: LLM, settings: ServerSettings) -> None:
        self.name, self.llm = name, llm
        self.capacity = llm.limits.max_chunks + settings.max_queue
        self.generates = llm.info.generates
        self.sees = self.generates and llm.info.pictures is not None
        wanted = settings.recommended_sampling and self.generates
        self.recommended = llm.recommended_settings if wanted else {}
        if llm.tokenizer is not None:
            llm.tokenizer.backend.get_vocab_size()  # loading it later would stop every thread
        self._settings = settings
        self._places = Budget(self.capacity, "completions")

    @contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """Holds places in the queue, from before any work is spent on a request to its end."""
        if sequences > self.capacity:
            message = (
                f"The request asks for {sequences} completions, and the server holds "
                f"{self.capacity} at most. Split it."
            )
            raise ApiError(400, message, param="n")
        check_engine(self.llm, self._settings)
        with self._places.holding(sequences):
            yield


@dataclass(frozen=True)
class ServedModel:
    """What a request's `model` names."""

    model: Model
    adapter: str | None

    @property
    def name(self) -> str:
        return self.model.name if self.adapter is None else self.adapter

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.model.llm.tokenizer_for(self.adapter)

    def need_tokenizer(self) -> Tokenizer:
        if (tokenizer := self.tokenizer) is None:
            raise ApiError(400, f"{self.name!r} has no tokenizer.", param="model")
        return tokenizer

    def chat_tokens(self, chat: Chat) -> list[int]:
        """However many there are: counting is how a client learns what to leave out."""
        self.need_tokenizer()
        return self.model.llm.tokenize(chat, self.adapter)


class Service:
    def __init__(self, models: Models, settings: ServerSettings) -> None:
        self.settings = settings
        named = name_models(models, settings)
        self.models = [Model(name, llm, settings) for name, llm in named.items()]
        self.metrics = Metrics(named)
        self.lanes = Lanes()
        self.pictures = Budget(MOST_PICTURES_HELD, "pictures")
        sees = any(model.sees for model in self.models)
        self.picture_bytes = settings.max_picture_bytes if sees else 0  # that a body may have
        self.started = int(time.time())
        if len(on_cpu := [llm for llm in named.values() if llm.options.target == "cpu"]) > 1:
            turns = Turns()
            for llm in on_cpu:
                llm.take_turns(turns)

    def served_models(self) -> list[ServedModel]:
        return [ServedModel(m, adapter) for m in self.models for adapter in (None, *m.llm.adapters)]

    def find(
        self, name: str | None, suits: Callable[[Model], bool] = lambda model: model.generates
    ) -> ServedModel:
        """Without a name, the first model that `suits` the route."""
        default = next(filter(suits, self.models), self.models[0])
        if name is None:
            return ServedModel(default, None)
        for model in self.models:
            if name == model.name or name in model.llm.adapters:
                return ServedModel(model, None if name == model.name else name)
        message = f"There is no model {name!r}. Ask for {default.name!r}, or see /v1/models."
        raise ApiError(404, message, param="model", code="model_not_found")

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Chat:
        """A conversation, with the operator's choices."""
        return Chat(messages, format=self.settings.chat_format, **options)
