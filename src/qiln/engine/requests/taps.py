"""What a caller can learn of a request's run, besides its tokens."""

from dataclasses import dataclass, field

import numpy as np

from qiln.runner import Floats


@dataclass(eq=False, repr=False)
class Taps:
    """It serves one request, and is read once that has ended."""

    logits_at: int | None = None  # a position of the prompt
    alignment: bool = False
    logits: Floats | None = field(default=None, init=False)  # of that position, before any rule
    _rows: list[Floats] = field(default_factory=list, init=False)

    @property
    def first(self) -> int | None:
        """The first position whose outputs it needs."""
        return 0 if self.alignment else self.logits_at

    @property
    def weights(self) -> Floats:
        """[positions, alignment heads, the source's tokens], for every position that was run."""
        return np.stack(self._rows)

    def note_logits(self, first: int, rows: Floats) -> None:
        if self.logits_at is not None and first <= self.logits_at < first + len(rows):
            self.logits = rows[self.logits_at - first].copy()

    def note_weights(self, first: int, rows: Floats, length: int) -> None:
        self._rows[first:] = (row.reshape(-1, length).copy() for row in rows)
