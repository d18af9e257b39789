"""A token sequence's progress through the model, in integers."""

import sys
from collections.abc import Sequence

from qiln.runner import BASE_MODEL, Chunk


class SequenceState:
    def __init__(
        self,
        prompt: list[int],
        max_length: int,
        *,
        adapter: int = BASE_MODEL,
        salt: str = "",
        all_logits: bool = False,
    ) -> None:
        self.tokens = prompt
        self.prompt_length = len(prompt)
        self.max_length = max_length
        self.adapter = adapter
        self.salt = salt  # KV is shared only between sequences of the same salt
        self.wants_logits_from = 0 if all_logits else len(prompt) - 1

        # The scheduler's.
        self.client: object = object()  # the batch is shared fairly between clients
        self.work: float | None = None  # the prefill that it seemed to need, while it waited
        self.passed = 0  # how many have gone ahead because it did not fit

        # The cache's.
        self.cached = 0  # tokens whose KV is in the pages, and whose effect is in `state`
        self.pages: list[int] = []
        self.published = 0  # pages that are in the prefix cache
        self.finite_until = sys.maxsize  # from this position on, nothing may be published
        self.window_pages: list[int] = []
        self.window_start = 0  # window pages before this one have been given back, and are -1
        self.state: int | None = None
        self.next_state: int | None = None  # a second slot, when a step must leave `state` as it is
        self.keeps_state = False  # every step gets a second slot, so that it can be run again
        self.checkpoints: list[int] = []  # page counts to be resumable from; see `Cache`
        self.rough_checkpoints: list[int] = []
        self.loading = False  # its memory is being filled from disk
        self.loadable = sys.maxsize  # pages; a file beyond them was damaged

    @property
    def watched(self) -> bool:
        """Somebody is reading its tokens as they come."""
        return False

    def chunk(self, count: int, draft: Sequence[int] = ()) -> Chunk:
        """The next `count` tokens, and guesses at those after them."""
        start, end = self.cached, self.cached + count
        logits = max(end + len(draft) - self.wants_logits_from, 0)
        tokens, states = [*self.tokens[start:end], *draft], None
        if self.state is not None:
            states = self.state, self.state if self.next_state is None else self.next_state
        return Chunk(tokens, start, self.pages, self.adapter, logits, self.window_pages, states)
