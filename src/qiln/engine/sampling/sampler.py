"""From a row of logits to a token, and to log-probabilities."""

import math
import os
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from qiln import _native
from qiln.engine.results import Alternatives
from qiln.engine.sampling.settings import Sampling
from qiln.engine.sampling.token_sets import LogitBias
from qiln.errors import RequestError
from qiln.runner import Floats

if TYPE_CHECKING:
    from qiln.engine.sampling.grammar import Guide
    from qiln.engine.sampling.rules import Rulebook, RuledReply

_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow float32
_MOST_NEEDED = 1024  # a runner gains nothing from knowing of more
_NOT_FINITE = (
    "no token can be chosen: the logits are not finite, or every token is banned; "
    "check logit_bias, and the model's or adapter's weights"
)


class _TokenValues:
    """A number for each of a growing set of tokens, laid out so that numpy needs no copy."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(set(tokens))}
        self._ids = array("q", self._places)
        self._values = array("f", [0.0]) * len(self._ids)

    def add(self, token: int, first_time: float = 0.0, each_time: float = 0.0) -> None:
        place = self._places.setdefault(token, len(self._ids))
        if place == len(self._ids):
            self._ids.append(token)
            self._values.append(first_time)
        self._values[place] += each_time

    def arrays(self) -> tuple[NDArray[np.int64], Floats]:
        """Views, which must be dropped before the next `add`."""
        return np.frombuffer(self._ids, np.int64), np.frombuffer(self._values, np.float32)


class Sampler:
    """One request's choice of tokens. It depends on the logits and on nothing around it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        constraint: "Guide | None" = None,
        stop_ids: Collection[int] = (),
        rulebook: "Rulebook | None" = None,
    ) -> None:
        self._rulebook = rulebook
        self._prompt = prompt
        self._stop_ids = stop_ids
        self._sampling = sampling
        self._constraint = constraint
        self._greedy = sampling.temperature < _GREEDY_BELOW or sampling.top_p == 0
        seed = int.from_bytes(os.urandom(8), "little") if sampling.seed is None else sampling.seed
        self._seed = seed % 2**64
        counting = sampling.presence_penalty or sampling.frequency_penalty
        self._penalties = _TokenValues(()) if counting else None
        self._bias = LogitBias.parse(sampling.logit_bias).arrays if sampling.logit_bias else None
        repeats = sampling.repetition_penalty != 1
        self._reorders = bool(self._bias or counting or constraint or repeats)
        self.adjusts = bool(self._reorders or sampling.min_tokens or rulebook)

    @property
    def logits_needed(self) -> int:
        """How many of the greatest logits decide a token; 0 if any may."""
        count = 1 if self._greedy else self._sampling.top_k
        banned = self._rulebook.most_banned if self._rulebook else 0
        if self._reorders or banned is None or not 0 < count <= _MOST_NEEDED:
            return 0
        return count + banned + (len(self._stops) if self._sampling.min_tokens else 0)

    # These three are made at the first token, so that a waiting request holds little.
    @cached_property
    def _seen(self) -> _TokenValues | None:
        return _TokenValues(self._prompt) if self._sampling.repetition_penalty != 1 else None

    @cached_property
    def _rules(self) -> "RuledReply | None":
        return self._rulebook.reply_to(self._prompt, self._stop_ids) if self._rulebook else None

    @cached_property
    def _stops(self) -> NDArray[np.intp]:
        return np.array([*self._stop_ids, *self._sampling.stop_token_ids], np.intp)

    @property
    def finished(self) -> bool:
        """The grammar allows nothing more."""
        return self._constraint is not None and self._constraint.finished

    def pick(self, logits: Floats, position: int) -> int:
        """Chooses the token that follows `position`, and remembers it. May change `logits`."""
        if not self.adjusts:
            return self.draw(logits, position)
        self._adjust(logits)
        if position + 1 - len(self._prompt) < self._sampling.min_tokens:
            _ban(logits, self._stops[self._stops < len(logits)])
        if self._rules:
            _ban(logits, self._rules.banned(logits))
        token = self.draw(logits, position)
        if self._rules:
            self._rules.accept(token)
        if self._seen:
            self._seen.add(token)
        if self._penalties:
            self._penalties.add(
                token, self._sampling.presence_penalty, self._sampling.frequency_penalty
            )
        if self._constraint:
            self._constraint.accept(token)
        return token

    def draw(self, logits: Floats, position: int) -> int:
        """Each position has its own random number, so a draft model can use the same one."""
        if self._greedy:
            token = int(logits.argmax())  # a NaN wins
            if not math.isfinite(logits[token]):
                raise RequestError(_NOT_FINITE)
            return token
        settings = self._sampling
        seed = xxh3_64_intdigest(position.to_bytes(8, "little"), self._seed)
        top_k = min(settings.top_k, len(logits))
        try:
            return _native.sample(
                logits, settings.temperature, top_k, settings.top_p, settings.min_p, seed
            )
        except ValueError:
            raise RequestError(_NOT_FINITE) from None

    def _adjust(self, logits: Floats) -> None:
        if self._rules:
            self._rules.add_biases(logits)
        if self._seen:
            ids, _ = self._seen.arrays()
            seen, penalty = logits[ids], self._sampling.repetition_penalty
            logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._penalties:
            ids, penalties = self._penalties.arrays()
            logits[ids] -= penalties
        if self._bias:
            ids, amounts = self._bias
            logits[ids] += amounts
        if self._rules:
            self._rules.favour_ending(logits)
        if self._constraint:
            self._constraint.mask(logits)


def _ban(logits: Floats, tokens: NDArray[np.intp]) -> None:
    """Unless no other token is left, as when a grammar allows only these."""
    before, logits[tokens] = logits[tokens], -np.inf
    if logits.max() == -np.inf:
        logits[tokens] = before


def score(logits: Floats, token: int, alternatives: int) -> tuple[float, Alternatives]:
    """The log-probability of `token`, and of the likeliest tokens."""
    try:
        total = _native.log_sum_exp(logits)
    except ValueError:
        raise RequestError(_NOT_FINITE) from None
    best = _likeliest(logits, alternatives) if alternatives else []
    return float(logits[token]) - total, {other: float(logits[other]) - total for other in best}


def _likeliest(logits: Floats, count: int) -> list[int]:
    # The least of `count` blocks' maxima is a floor under the best `count`, and few pass it.
    width = len(logits) // count
    floor = logits[: width * count].reshape(count, width).max(axis=1).min() if width else -np.inf
    candidates = np.flatnonzero(logits >= floor)
    best: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return best
