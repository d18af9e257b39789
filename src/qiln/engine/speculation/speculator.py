"""Speculative decoding: how many guessed tokens are worth checking in this step.

A guess is kept only if it is the very token that the request then picks from the model's own
logits, so guessing can change the speed and nothing else.
"""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul
from typing import Protocol

from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import Request
from qiln.engine.speculation.step_cost import StepCost
from qiln.runner import Chunk, Limits

# After a wrong guess, a memory that cannot be cut back runs the right ones again. With more than
# this many to run again, a step goes without guesses, so that they are not run a third time.
_LONGEST_REPLAY = 6
# Steps of one width cannot show what a row costs, so now and then one goes without guesses.
_PLAIN_EVERY = 64


class Drafter(Protocol):
    @property
    def cost(self) -> float:
        """Of one round of guesses, in one-row steps of the main model."""

    def prepare(self, step: dict[Request, Chunk]) -> None:
        """May ask more of any step that is about to run."""
        return

    def observe(self, request: Request, chunk: Chunk, right: int) -> None:
        """The chunk has been recorded, and was right up to there."""
        return

    def chances(self, request: Request, most: int) -> list[float]:
        """For up to `most` guesses, the chance that each is right if those before it are."""

    def unread(self, request: Request) -> int:
        """The tokens that it would have to read only in order to guess."""
        return 0

    def guess(self, lengths: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Guesses at most that many tokens for each request."""

    def forget(self, request: Request) -> None: ...


class Speculator:
    def __init__(self, drafter: Drafter, limits: Limits, draft_tokens: int) -> None:
        self._drafter = drafter
        self._max_rows = limits.max_tokens
        self._draft_tokens = draft_tokens
        self.cost = StepCost()
        self._until_plain = 2
        self.prepare, self.observe, self.forget = drafter.prepare, drafter.observe, drafter.forget

    def add_drafts(self, step: dict[Request, Chunk], memory: MemoryManager) -> int:
        """Lengthens the chunks of a step that only decodes, and returns its rows.

        A step with prefill is full already, and gives 0.
        """
        chances = {}
        most_tokens = 1 if memory.cuts_back else _LONGEST_REPLAY + self._draft_tokens + 1
        for request, chunk in step.items():
            count = len(chunk.tokens)
            if count > most_tokens or not chunk.wanted or not request.generated:
                return 0
            room = request.max_length - len(request.tokens) - 1 if count <= _LONGEST_REPLAY else 0
            chances[request] = self._drafter.chances(request, min(room, self._draft_tokens))
        self._until_plain -= 1
        if self._until_plain < 0 or not any(chances.values()):
            self._until_plain = _PLAIN_EVERY
            return _rows(step)
        max_rows = self._max_rows - (_rows(step) - len(step))
        lengths = choose_lengths(
            list(chances.values()), self.cost, self._drafter.cost, max_rows, not memory.cuts_back
        )
        wanted = {
            request: length
            for request, length in zip(chances, lengths, strict=True)
            if length and self._reading(request) <= self._saving(request, chances[request][:length])
        }
        if not wanted:
            self.cost.relax(min(self._reading(each) for each in chances if chances[each]))
        for request, draft in self._drafter.guess(wanted).items():
            tokens = [*step[request].tokens, *draft]
            if draft and (longer := memory.tentative_chunk(request, tokens, request.cached)):
                step[request] = longer
        return _rows(step)

    def _reading(self, request: Request) -> float:
        """What the drafter must spend before it can guess."""
        return self._drafter.cost * (self.cost(1 + self._drafter.unread(request)) - 1)

    def _saving(self, request: Request, chances: list[float]) -> float:
        """What drafts like this one would save, until the reply is as long as it may be."""
        tokens, length = 1 + sum(accumulate(chances, mul)), len(chances)
        each = 1 - (self.cost(1 + length) + length * self._drafter.cost) / tokens
        return max(0.0, each) * (request.max_length - len(request.tokens))


def _rows(step: Mapping[Request, Chunk]) -> int:
    return sum(len(chunk.tokens) for chunk in step.values())


def choose_lengths(
    chances: list[list[float]],
    step_cost: StepCost,
    round_cost: float,
    max_rows: int,
    replays: bool = False,
) -> list[int]:
    """Deepens the drafts, a round at a time, while that raises the expected tokens per second.

    With `replays`, the right guesses before a wrong one are rows of the next step too.
    """
    rows = len(chances)
    tokens, drafting_cost, replayed = float(rows), 0.0, 0.0
    lengths = [0] * rows
    alive = dict.fromkeys(range(rows), 1.0)  # the chance that a draft is right so far
    for depth in range(max(map(len, chances))):
        rate = tokens / (step_cost(rows + replayed) + drafting_cost)
        worth_a_row = rate * (step_cost(rows + 1) - step_cost(rows))
        deeper = {
            index: chance
            for index, so_far in alive.items()
            if depth < len(chances[index])
            and (chance := so_far * chances[index][depth]) > worth_a_row
        }
        if not deeper or rows + len(deeper) > max_rows:
            break
        if replays:
            replayed += depth * sum(alive[index] - chance for index, chance in deeper.items())
        alive = deeper
        rows += len(alive)
        tokens += sum(alive.values())
        drafting_cost += round_cost * step_cost(len(alive))
        if tokens / (step_cost(rows + replayed) + drafting_cost) <= rate:
            break
        for index in alive:
            lengths[index] += 1
    return lengths


class HitRate:
    """How often guesses were right of late, starting from a prior."""

    _PRIOR_WEIGHT = 6.0
    _MEMORY = 0.97

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._weight = self._PRIOR_WEIGHT

    def note(self, hit: bool) -> None:
        self._weight = self._weight * self._MEMORY + 1
        self.chance += (hit - self.chance) / self._weight
