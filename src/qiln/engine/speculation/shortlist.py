"""The part of the vocabulary that a draft head scores.

Scoring all of it would be most of a guess's cost. Tokenizers number their tokens roughly by how
common they are, so a guess is sought among the first ones, and near those that the text has had.
"""

from collections.abc import Sequence

import numpy as np

from qiln.engine.speculation.speculator import HitRate

COMMON_TOKENS = 32768
_PRIOR = 0.95
_WORTH = 0.5  # in steps: a token that is not listed would not always have been guessed


class Shortlist:
    def __init__(self, vocab_size: int, block: int, prompt: Sequence[int]) -> None:
        self.listed = np.zeros(-(-vocab_size // block), bool)  # by block of neighbouring tokens
        self.listed[: -(-COMMON_TOKENS // block)] = True
        self.listed[np.minimum(prompt, vocab_size - 1) // block] = True
        self.share = float(self.listed.mean())
        self._block = block
        self._coverage = HitRate(_PRIOR)

    def add(self, token: int) -> None:
        block = min(token // self._block, len(self.listed) - 1)
        covered = bool(self.listed[block])
        self._coverage.note(covered)
        if not covered:
            self.listed[block] = True
            self.share += 1 / len(self.listed)

    def pays(self, vocabulary_cost: float) -> bool:
        """Whether it saves more than the guesses that it misses, which depends on the text."""
        return vocabulary_cost * (1 - self.share) > _WORTH * (1 - self._coverage.chance)
