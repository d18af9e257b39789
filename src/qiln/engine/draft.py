"""Guesses from a smaller model with the same vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qiln.engine.pages import PagePool
from qiln.engine.request import Request
from qiln.engine.speculation import HitRate
from qiln.engine.step_cost import TYPICAL_ROW_COST
from qiln.errors import RequestError
from qiln.runner import Chunk, Runner

_PRIOR = 0.7
_LIKELY_SAVING = 0.25  # of a step per token, against which reading the prompt is weighed


@dataclass
class _Shadow:
    """The draft model's copy of a request."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0  # the request's own tokens that are in `pages`; the guesses follow them
    guesses: list[int] = field(default_factory=list)
    rate: HitRate = field(default_factory=lambda: HitRate(_PRIOR))

    def check_guesses(self, tokens: list[int]) -> None:
        start, right = self.cached, 0
        for guess, token in zip(self.guesses, tokens[start:], strict=False):
            self.rate.note(guess == token)
            if guess != token:
                break
            right += 1
        if self.guesses:
            # The last guess was never run, and the newest token must be, for its logits.
            self.cached = min(start + right, start + len(self.guesses) - 1, len(tokens) - 1)
        self.guesses = []


class ModelDrafter:
    """A request whose guesses stop paying is not guessed for again."""

    def __init__(self, runner: Runner, cost: float, vocab_size: int) -> None:
        self.cost = cost
        self._runner = runner
        self._limits = runner.limits
        self._vocab_size = min(vocab_size, self._limits.vocab_size)  # their padding may differ
        self._pool = PagePool(self._limits.page_count, self._limits.page_size)
        self._shadows: dict[Request, _Shadow] = {}

    def chances(self, request: Request, most: int) -> list[float]:
        if request not in self._shadows:
            self._shadows[request] = _Shadow()
        shadow, known = self._shadows[request], len(request.tokens)
        shadow.check_guesses(request.tokens)
        catching_up = (known - shadow.cached - 1) * TYPICAL_ROW_COST * self.cost
        if catching_up > (request.max_length - known) * _LIKELY_SAVING:
            return []
        return [shadow.rate.chance] * min(most, self._limits.ctx_len - known)

    def guess(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        step = self._catch_up(lengths)
        while step:
            rows = iter(self._runner.step(list(step.values())))
            following = {}
            for request, chunk in step.items():
                if not chunk.logits:
                    continue
                end, guesses = chunk.start + len(chunk.tokens), self._shadows[request].guesses
                size = min(self._vocab_size, request.vocab_size or self._vocab_size)
                try:
                    guesses.append(request.sampler.draw(next(rows)[:size], end - 1))
                except RequestError:  # the draft model's logits are not finite
                    guesses.append(0)
                if len(guesses) < lengths[request]:
                    following[request] = Chunk(guesses[-1:], end, chunk.pages)
            step = following
        return {request: self._shadows[request].guesses for request in lengths}

    def forget(self, request: Request) -> None:
        if shadow := self._shadows.pop(request, None):
            self._pool.release(shadow.pages)

    def _catch_up(self, lengths: Mapping[Request, int]) -> dict[Request, Chunk]:
        """One step over the tokens that the draft model has not seen; a long prompt takes more."""
        step: dict[Request, Chunk] = {}
        budget = self._limits.max_tokens
        for request, length in lengths.items():
            shadow, known = self._shadows[request], len(request.tokens)
            if not budget or len(step) == self._limits.max_chunks:
                break
            if self._pool.grow(shadow.pages, known + length):
                start, end = shadow.cached, min(known, shadow.cached + budget)
                tokens = [min(token, self._vocab_size - 1) for token in request.tokens[start:end]]
                step[request] = Chunk(tokens, start, shadow.pages, logits=int(end == known))
                shadow.cached = end
                budget -= end - start
        return step
