"""Whisper's rules for one window: where timestamps go, and when a loop ends the attempt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.runner import Floats

# A loop is the same tokens this many times over, and at least this long in all.
_LOOP_REPEATS, _LOOP_TOKENS = 4, 40
_LOOP_CHECK_EVERY = 8


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Text comes first, then `end`, other special tokens, and the timestamps."""

    end: int
    first_timestamp: int
    timestamps: int
    latest_start: int  # the most steps of time before the first segment
    suppressed: NDArray[np.intp]
    not_first: NDArray[np.intp]


class TimestampRules:
    """A `Guide`. It also keeps each token's log-probability among those that were allowed."""

    def __init__(self, vocabulary: Vocabulary, timed: bool) -> None:
        self._vocabulary, self._timed = vocabulary, timed
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.loops_from: int | None = None  # the place in `tokens` where the first repeat begins
        self._earliest = vocabulary.first_timestamp
        self._row: Floats | None = None

    @property
    def finished(self) -> bool:
        return self.loops_from is not None

    def mask(self, logits: Floats) -> None:
        words = self._vocabulary
        logits[words.suppressed] = -np.inf
        logits[words.end + 1 : words.first_timestamp] = -np.inf
        logits[words.first_timestamp + words.timestamps * self._timed :] = -np.inf
        if not self.tokens:
            logits[words.not_first] = -np.inf
        if self._timed:
            self._mask_times(logits)
        self._row = logits

    def accept(self, token: int) -> None:
        row, self._row = self._row, None
        assert row is not None
        self.logprobs.append(float(row[token]) - _native.log_sum_exp(row))
        self.tokens.append(token)
        if token >= self._vocabulary.first_timestamp:
            # A segment may start where the last one ended, but it must have some length.
            self._earliest = token + (not self._just_closed())
        if len(self.tokens) % _LOOP_CHECK_EVERY == 0:
            places = [at for at, each in enumerate(self.tokens) if each < self._vocabulary.end]
            if (start := repeats_from([self.tokens[at] for at in places])) is not None:
                self.loops_from = places[start]

    def _just_closed(self) -> bool:
        last_two, first = self.tokens[-2:], self._vocabulary.first_timestamp
        return len(last_two) == 2 and last_two[0] < first <= last_two[1]

    def _mask_times(self, logits: Floats) -> None:
        words = self._vocabulary
        others, times = logits[: words.first_timestamp], logits[words.first_timestamp :]
        if not self.tokens:
            others[:] = times[words.latest_start + 1 :] = -np.inf
            return
        logits[words.first_timestamp : self._earliest] = -np.inf
        if self._just_closed():
            others[: words.end] = -np.inf
        elif self.tokens[-1] >= words.first_timestamp:
            times[:] = -np.inf
        # The chance of a timestamp is spread over many, so they count together.
        if times.max() > -np.inf and _native.log_sum_exp(times) > others.max():
            others[:] = -np.inf


def repeats_from(tokens: Sequence[int]) -> int | None:
    """If the tokens end in a loop, where its second round begins."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start + period >= max(_LOOP_TOKENS, _LOOP_REPEATS * period):
            return start
    return None
