"""Guesses from a smaller model with the same vocabulary."""

from collections.abc import Mapping
from dataclasses import replace

from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import Request
from qiln.engine.sequence import SequenceState
from qiln.engine.speculation.speculator import Drafter, HitRate
from qiln.errors import RequestError
from qiln.prompt import Prompt
from qiln.runner import Chunk, Runner

_PRIOR = 0.7


class _DraftSequence(SequenceState):
    """The draft model's copy of a request. Its guesses follow the tokens that are cached."""

    def __init__(self, request: Request, ctx_len: int) -> None:
        super().__init__(Prompt(request.tokens), min(request.max_length, ctx_len))
        self.tokens = request.tokens  # the same list, which the request adds to
        self.top_k = request.top_k
        self.admitted = False
        self.guesses: list[int] = []
        self.rate = HitRate(_PRIOR)

    def check_guesses(self) -> int:
        """Returns up to where the KV is right."""
        guesses, self.guesses, right = self.guesses, [], 0
        for guess, token in zip(guesses, self.tokens[self.cached :], strict=False):
            self.rate.note(guess == token)
            if guess != token:
                break
            right += 1
        # The last guess was never run, and the newest token must be, for its logits.
        return min(self.cached + min(right, len(guesses) - 1), len(self.tokens) - 1)


class ModelDrafter(Drafter):
    """A request whose guesses stop paying is not guessed for again."""

    def __init__(self, runner: Runner, cost: float, vocab_size: int) -> None:
        self._cost = cost
        self._runner = runner
        self._limits = runner.limits
        self._vocab_size = min(vocab_size, self._limits.vocab_size)  # their padding may differ
        self._memory = MemoryManager(self._limits)
        self._sequences: dict[Request, _DraftSequence] = {}

    @property
    def cost(self) -> float:
        return self._cost

    def chances(self, request: Request, most: int) -> list[float]:
        if request not in self._sequences:
            if any(span.source for span in request.prompt.spans):
                return []  # the draft model cannot read the rows, so its guesses would be blind
            self._sequences[request] = _DraftSequence(request, self._limits.ctx_len)
        seq, known = self._sequences[request], len(request.tokens)
        if seq.cached == known:  # the step that was to check its guesses failed
            return []
        if seq.guesses:
            right = seq.check_guesses()
            if self._memory.cuts_back:
                self._memory.advance(seq, right, right)
            else:
                self._memory.take_back(seq)
        return [seq.rate.chance] * min(most, self._limits.ctx_len - known)

    def unread(self, request: Request) -> int:
        return len(request.tokens) - self._sequences[request].cached - 1

    def guess(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        step = self._catch_up(lengths)
        while step:
            rows = iter(self._runner.step(list(step.values())).logits)
            following = {}
            for request, chunk in step.items():
                seq, end = self._sequences[request], chunk.start + len(chunk.tokens)
                if not seq.guesses:
                    self._memory.advance(seq, end, end)
                if not chunk.wanted:
                    continue
                size = min(self._vocab_size, request.vocab_size or self._vocab_size)
                try:
                    seq.guesses.append(request.sampler.draw(next(rows)[:size], end - 1))
                except RequestError:  # the draft model's logits are not finite
                    seq.guesses.append(0)
                if len(seq.guesses) < lengths[request] and (
                    more := self._memory.tentative_chunk(seq, seq.guesses[-1:], end)
                ):
                    following[request] = replace(more, wanted=1)
            step = following
        return {request: self._sequences[request].guesses for request in lengths}

    def forget(self, request: Request) -> None:
        if seq := self._sequences.pop(request, None):
            self._memory.release(seq)

    def _catch_up(self, lengths: Mapping[Request, int]) -> dict[Request, Chunk]:
        """One step over the tokens that the draft model has not seen; a long prompt takes more."""
        step: dict[Request, Chunk] = {}
        budget, memory = self._limits.max_tokens, self._memory
        for request in lengths:
            seq, known = self._sequences[request], len(request.tokens)
            if not budget or len(step) == self._limits.max_chunks:
                break
            seq.admitted = seq.admitted or memory.admit(seq)
            if seq.admitted and memory.pages.grow(seq, known):
                end = memory.reach(seq, min(known, seq.cached + budget))
                chunk = memory.chunk(seq, end)
                tokens = [min(token, self._vocab_size - 1) for token in chunk.tokens]
                step[request] = replace(chunk, tokens=tokens, wanted=int(end == known))
                budget -= len(tokens)
        return step
