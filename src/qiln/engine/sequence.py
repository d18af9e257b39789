"""A token sequence's progress through the model, in integers."""

from typing import TypeVar

from qiln.prompt import Prompt
from qiln.runner import BASE_MODEL


class SequenceState:
    def __init__(
        self,
        prompt: Prompt,
        max_length: int,
        *,
        adapter: int = BASE_MODEL,
        adapter_digest: str = "",
        all_logits: bool = False,
    ) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.tokens)  # and then those that are generated
        self.prompt_length = len(self.tokens)
        self.max_length = max_length
        self.adapter = adapter
        self.adapter_digest = adapter_digest  # the start of its prefix key
        self.cache_salt = ""  # sequences share nothing that is cached unless theirs are equal
        self.wants_logits_from = 0 if all_logits else self.prompt_length - 1
        self.top_k = 0  # as `Chunk.top_k`
        self.cached = 0  # the tokens that its memory holds
        self.repeatable = False  # no step may overwrite what it reads, so each can be run again

        # The scheduler's.
        self.tenant = ""  # the batch is shared fairly between tenants,
        self.client: object = object()  # and each one's part between its clients
        self.work: float | None = None  # an estimate of its prefill, made while it waits
        self.passed = 0  # how many have gone ahead because it did not fit

    @property
    def watched(self) -> bool:
        """Somebody is reading its tokens as they come."""
        return False

    def page_key(self, index: int, size: int) -> tuple[int | str, ...]:
        """What a page adds to the prefix before it. Memory and disk both cache by this."""
        start, end = index * size, (index + 1) * size
        tokens: tuple[int | str, ...] = tuple(self.tokens[start:end])
        if not index and self.cache_salt:
            tokens = (f"salt:{self.cache_salt}", *tokens)
        return tokens if self.prompt.is_plain else (*tokens, *self.prompt.key(start, end))


T = TypeVar("T", bound=SequenceState)
