"""A loaded model: its engine, its queue and its health."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile

from qiln.chat.conversation import Chat
from qiln.engine.requests.intake import PromptLike
from qiln.llm import LLM
from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError
from qiln.serve.models.offer import Offer
from qiln.serve.settings import ServerSettings
from qiln.tokenizer.tokenizer import Tokenizer


def check_engine(llm: LLM, settings: ServerSettings) -> None:
    stats = llm.stats()
    if stats.error is not None:
        raise ApiError(503, f"The engine has stopped: {stats.error}.", code="engine_dead")
    if stats.stalled_seconds > settings.stall_seconds:
        message = f"The engine has been in one step for {stats.stalled_seconds:.0f} seconds."
        raise ApiError(503, message, code="engine_stuck")


class Model:
    """An engine, with a queue of its own."""

    def __init__(self, offer: Offer, llm: LLM, settings: ServerSettings) -> None:
        self.offer, self.name, self.llm = offer, offer.name, llm
        self.capacity = llm.limits.max_chunks + settings.max_queue
        self.generates = llm.info.generates
        self.sees = self.generates and llm.info.pictures is not None
        wanted = settings.recommended_sampling and self.generates
        self.recommended = llm.recommended_settings if wanted else {}
        if llm.tokenizer is not None:
            llm.tokenizer.backend.get_vocab_size()  # loading it later would stop every thread
        self.added_adapters: set[str] = set()  # by clients
        self._settings = settings
        self._places = Budget(self.capacity, "completions")

    @property
    def adapters(self) -> tuple[str, ...]:
        """Those that clients may name."""
        return tuple(name for name in self.llm.adapters if name != self.offer.adapter)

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
        is_own = self.adapter == self.model.offer.adapter
        return self.model.name if is_own or self.adapter is None else self.adapter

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
        return self.model.llm.tokenize(self.opened(chat), self.adapter)

    def opened(self, prompt: PromptLike) -> PromptLike:
        """A conversation gets the model's system prompt, if it has none, and its examples."""
        offer = self.model.offer
        if not isinstance(prompt, Chat) or not (offer.system or offer.examples):
            return prompt
        own = list(takewhile(lambda each: each["role"] in ("system", "developer"), prompt.messages))
        system = own or ([{"role": "system", "content": offer.system}] if offer.system else [])
        return replace(prompt, messages=[*system, *offer.examples, *prompt.messages[len(own) :]])
