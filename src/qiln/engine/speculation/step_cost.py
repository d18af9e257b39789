"""What a step of several rows costs on this machine, in steps of one row."""

import math

# Up to a few rows, a step is bound by reading the weights; after that, by arithmetic.
_CHEAP_ROWS = 4
_CHEAP_SHARE = 0.5  # of a later row's cost
TYPICAL_ROW_COST = 0.12
_ROW_COST_RANGE = (0.02, 2.0)

_MAX_SURPRISE = 0.25  # in log time: a step that was descheduled teaches little
_LEARNING_RATE = 0.2
_RELAXATION = 0.003  # towards the typical cost, so that guessing is tried again after a bad spell


class StepCost:
    """Fits seconds = one_row * (1 + row_cost * extra rows) to the steps as they are timed."""

    def __init__(self) -> None:
        self.row_cost = TYPICAL_ROW_COST
        self._one_row: float | None = None
        self._usual_share = 0.0

    def __call__(self, rows: int) -> float:
        cheap = min(rows, _CHEAP_ROWS)
        return 1 + ((cheap - 1) * _CHEAP_SHARE + rows - cheap) * self.row_cost

    def note(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        cost = self(rows)
        share = 1 - 1 / cost  # of the time, that the extra rows should have taken
        if self._one_row is None:
            self._one_row, self._usual_share = seconds / cost, share
        surprise = math.log(seconds / (self._one_row * cost))
        surprise = max(-_MAX_SURPRISE, min(surprise, _MAX_SURPRISE))
        # Only a step that is wider or narrower than usual can tell the two unknowns apart.
        change = surprise * (share - self._usual_share)
        change += _RELAXATION * math.log(TYPICAL_ROW_COST / self.row_cost)
        low, high = _ROW_COST_RANGE
        row_cost = max(low, min(self.row_cost * math.exp(change), high))
        pivot = self._usual_share * math.log(row_cost / self.row_cost)  # usual steps cost the same
        self.row_cost = row_cost
        self._one_row *= math.exp(_LEARNING_RATE * surprise - pivot)
        self._usual_share += _LEARNING_RATE * (share - self._usual_share)
