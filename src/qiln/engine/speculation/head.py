"""Guesses from a draft head, which reads the model's own last states.

The head's row t is made of the state at t and the token at t + 1, and guesses the token at t + 2.
A head with KV keeps it under the numbers of the model's pages, so the prefix cache serves it too.
Rows wait until a guess needs them or their page is full, so an idle head costs next to nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from qiln.engine.memory.pages import Held, Pages
from qiln.engine.requests.request import Request
from qiln.engine.speculation.shortlist import Shortlist
from qiln.engine.speculation.speculator import Drafter, HitRate
from qiln.errors import RequestError
from qiln.prompt import Prompt, Span
from qiln.runner import Chunk, DraftHead, Floats

_PRIOR = 0.7
_DOUBTFUL = 0.5  # below this hit rate an idle head is tried once a page, to see if it has improved
_OVERHEAD = 1.15  # a small step costs more than its share of the bytes
_SHORTEST_REPLY = 4
_READ_PER_TOKEN = 64  # of the prompt's end, for each token that the reply may have


@dataclass(eq=False, repr=False)
class _Trail:
    """The head's way through a sequence, from one admission to its release."""

    held: Held
    first: int  # the rows before this one are left out, unless the prefix cache has them
    done: int  # the head's KV is right up to here
    end: int  # of the states that the model has given
    states: Floats  # the last ones: those from `done` on, and at least one
    window_pages: Sequence[int] = ()
    written: dict[int, int] = field(default_factory=dict)  # unpublished pages, by their index


class _Guessing:
    def __init__(self, request: Request, head: DraftHead, prior: float) -> None:
        self.rate = HitRate(prior)
        self.shortlist = Shortlist(head.graph.width, head.block, request.tokens)
        self.known = len(request.tokens)  # the guesses follow so many tokens
        self.guesses: list[int] = []
        self.idle = True  # in this page
        self.trail: _Trail | None = None
        turned = (each for each in request.prompt.spans if each.positions is not None)
        spans = [Span(each.start, each.end, positions=each.positions) for each in turned]
        self.positions = Prompt(request.prompt.tokens, spans)


class HeadDrafter(Drafter):
    def __init__(self, head: DraftHead, pages: Pages, banned: Sequence[int] = ()) -> None:
        """The `banned` tokens are never guessed."""
        self._head, self._pages, self._size = head, pages, pages.size
        self._keeps_kv = not head.graph.borrows_kv
        self._banned = np.array([token for token in banned if token < head.graph.width], np.intp)
        self._requests: dict[Request, _Guessing] = {}
        self._filled: dict[int, object] = {}  # the stamps of the cached pages that have its KV
        self._rate = HitRate(_PRIOR)  # where the next request starts from

    @property
    def cost(self) -> float:
        head, lists = self._head, self._shortlists(self._requests)
        share = max((each.share for each in lists), default=1.0)
        return _OVERHEAD * (head.layers_cost + share * head.vocabulary_cost)

    def prepare(self, step: dict[Request, Chunk]) -> None:
        for request, chunk in step.items():
            if request.max_length - request.prompt_length < _SHORTEST_REPLY:
                continue
            trail = self._trail(request) or self._follow(request)
            if (count := chunk.start + len(chunk.tokens) - trail.end) > 0:
                states = np.empty((count, trail.states.shape[1]), np.float32)
                step[request] = replace(chunk, last_states=states)

    def observe(self, request: Request, chunk: Chunk, right: int) -> None:
        trail = self._trail(request)
        if trail is None or chunk.last_states is None or right <= trail.end:
            return
        seq = self._requests[request]
        self._check_guesses(seq, request.tokens[seq.known :])
        crosses = right // self._size > trail.end // self._size
        waiting = trail.states[len(trail.states) - (trail.end - trail.done) :]
        trail.states = np.concatenate([waiting, chunk.last_states[: right - trail.end]])
        trail.end, trail.window_pages = right, chunk.window_pages
        if not self._keeps_kv:
            trail.done = right
        if crosses:
            replying = right == len(request.tokens) - 1 and not request.finish_reason
            if replying and seq.idle and seq.rate.chance < _DOUBTFUL and self.chances(request, 1):
                self.guess({request: 1})
            elif trail.done < right:
                self._head.step([self._catch_up(request, trail, wanted=0)])
            seq.idle = True
        self._note_filled(trail)

    def chances(self, request: Request, most: int) -> list[float]:
        trail = self._trail(request)
        if trail is None or trail.end != len(request.tokens) - 1 or not len(trail.states):
            return []
        return [self._requests[request].rate.chance] * most

    def guess(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        drafts: dict[Request, list[int]] = {request: [] for request in lengths}
        if not lengths:
            return drafts
        step = {}
        for request in lengths:
            seq = self._requests[request]
            seq.guesses, seq.idle = drafts[request], False
            assert seq.trail
            top_k = request.top_k and request.top_k + len(self._banned)
            step[request] = replace(self._catch_up(request, seq.trail, wanted=1), top_k=top_k)
        blocks, tokens = self._scored(lengths)
        while step:
            result = self._head.step(list(step.values()), blocks)
            rows = zip(step.items(), result.logits, result.outputs["hidden"], strict=True)
            step = {}
            for (request, chunk), logits, state in rows:
                draft = drafts[request]
                position = len(request.tokens) + len(draft) - 1
                try:
                    draft.append(self._pick(request, logits, tokens, position))
                except RequestError:  # the head's logits are not finite
                    self._requests[request].rate.note(False)
                    continue
                if len(draft) < lengths[request] and self._pages.grow(request, position + 2):
                    step[request] = self._going_on(request, chunk, draft[-1], state)
        return drafts

    def forget(self, request: Request) -> None:
        self._requests.pop(request, None)

    def _trail(self, request: Request) -> _Trail | None:
        """None before its first step, and after it was preempted."""
        seq = self._requests.get(request)
        trail = seq.trail if seq else None
        return trail if trail and trail.held is self._pages.held[request] else None

    def _follow(self, request: Request) -> _Trail:
        if request not in self._requests:
            self._requests[request] = _Guessing(request, self._head, self._rate.chance)
        known = len(request.tokens)
        first = known - 1
        if self._keeps_kv:  # a short reply would not repay reading all of a long prompt
            first = known - _READ_PER_TOKEN * (request.max_length - known)
            first = max(first - first % self._size, request.cached)
        states = np.empty((0, self._head.graph.outputs["hidden"]), np.float32)
        trail = _Trail(self._pages.held[request], first, first, first, states)
        self._requests[request].trail = trail
        return trail

    def _check_guesses(self, seq: _Guessing, new_tokens: list[int]) -> None:
        for guess, token in zip(seq.guesses, new_tokens, strict=False):
            seq.rate.note(guess == token)
            self._rate.note(guess == token)
            if guess != token:
                break
        for token in new_tokens:
            seq.shortlist.add(token)
        seq.guesses, seq.known = [], seq.known + len(new_tokens)

    def _catch_up(self, request: Request, trail: _Trail, wanted: int) -> Chunk:
        """The rows that wait, or else the last one again."""
        start, end = min(trail.done, trail.end - 1), trail.end
        # A reply that has stopped has no token after its last state.
        tokens = [*request.tokens[start + 1 : end + 1], request.tokens[-1]][: end - start]
        inputs = self._requests[request].positions.inputs(start + 1, end + 1, {})
        turns = inputs.get("rotary_positions", np.arange(start + 1, end + 1))
        axes = self._head.graph.rotary_axes
        turns = np.broadcast_to(turns.reshape(end - start, -1)[:, :axes], (end - start, axes))
        inputs = {"rows": trail.states[start - end :], "rotary_positions": turns}
        if not self._keeps_kv:
            # The window of the row before the model's next may begin in a page that has gone.
            recent = [page if page >= 0 else trail.window_pages[-1] for page in trail.window_pages]
            return Chunk(tokens, start, trail.held.pages, window_pages=recent, inputs=inputs)
        for index in range(-(-trail.done // self._size), -(-end // self._size)):
            trail.written[index] = trail.held.pages[index]
        trail.done = end
        pages = self._pages_with_kv(trail, start // self._size)
        start -= (len(trail.held.pages) - len(pages)) * self._size
        return Chunk(tokens, start, pages, wanted=wanted, inputs=inputs)

    def _going_on(self, request: Request, before: Chunk, token: int, state: Floats) -> Chunk:
        """A head without KV makes all its guesses from one position."""
        turns = before.inputs["rotary_positions"][-1:]
        if not self._keeps_kv:
            return replace(before, tokens=[token], inputs={**before.inputs, "rows": state[None]})
        own = self._pages.held[request].pages
        pages = [*before.pages, *own[own.index(before.pages[-1]) + 1 :]]  # it may have grown
        start = before.start + len(before.tokens)
        after = replace(before, tokens=[token], start=start, pages=pages)
        return replace(after, inputs={"rows": state[None], "rotary_positions": turns + 1})

    def _pages_with_kv(self, trail: _Trail, current: int) -> list[int]:
        """Keys carry their positions, so pages without the head's KV can just be left out."""
        pages, stamps = trail.held.pages, self._pages.slots.stamps
        first = trail.first // self._size
        return [
            page
            for index, page in enumerate(pages[:current])
            if (self._filled.get(page) is stamps[page] if page in stamps else index >= first)
        ] + pages[current:]

    def _note_filled(self, trail: _Trail) -> None:
        """A page that was swapped for an equal one in the cache has taken its rows with it."""
        whole = min(trail.held.published, trail.done // self._size)
        for index in [index for index in trail.written if index < whole]:
            if (page := trail.written.pop(index)) == trail.held.pages[index]:
                self._filled[page] = self._pages.slots.stamps[page]

    def _shortlists(self, requests: Mapping[Request, object]) -> list[Shortlist]:
        """None at all, if any request needs the whole vocabulary."""
        lists = [self._requests[request].shortlist for request in requests]
        return lists if all(each.pays(self._head.vocabulary_cost) for each in lists) else []

    def _scored(
        self, requests: Mapping[Request, object]
    ) -> tuple[NDArray[np.int32] | None, NDArray[np.int32] | None]:
        """The blocks of the vocabulary to score, and their tokens. None is all."""
        if not (lists := self._shortlists(requests)):
            return None, None
        size = self._head.block
        blocks = np.flatnonzero(np.any([each.listed for each in lists], 0)).astype(np.int32)
        tokens = np.add.outer(blocks * size, np.arange(size, dtype=np.int32)).ravel()
        return blocks, tokens[tokens < self._head.graph.width]

    def _pick(
        self, request: Request, logits: Floats, tokens: NDArray[np.int32] | None, position: int
    ) -> int:
        logits[self._banned] = -np.inf
        if tokens is None:
            token = request.sampler.draw(logits, position)
        else:
            token = int(tokens[request.sampler.draw(logits.take(tokens), position)])
        return min(token, (request.vocab_size or len(logits)) - 1)
