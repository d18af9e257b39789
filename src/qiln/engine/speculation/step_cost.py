"""What a step of several rows costs on this machine, in steps of one row."""

import math

# Up to a few rows, a step is bound by reading the weights; after that, by arithmetic.
_CHEAP_ROWS = 4
_CHEAP_SHARE = 0.5  # of a later row's cost
TYPICAL_ROW_COST = 0.12
_ROW_COST_RANGE = (0.02, 2.0)

# All in log time.
_MAX_SURPRISE = 0.25  # a step that was descheduled teaches little
_NOISE = 0.1**2  # the variance of one step's time
_DOUBT = 0.5**2  # that of a cost before anything is known, and at most
_DRIFT, _ROW_DRIFT = 0.03**2, 0.015**2  # what a step adds to those of the two costs
_RELAXATION = 0.003  # towards the typical cost, so that guessing is tried again after a bad spell


class StepCost:
    """Fits seconds = one_row * (1 + row_cost * extra rows) to the steps as they are timed.

    It is a Kalman filter over the logarithms of the two, so it learns fast while it knows little.
    """

    def __init__(self) -> None:
        self.row_cost = TYPICAL_ROW_COST
        self._one_row: float | None = None
        self._variances = _DOUBT, _DOUBT, 0.0  # of one_row, of row_cost, and their covariance

    def __call__(self, rows: int) -> float:
        cheap = min(rows, _CHEAP_ROWS)
        return 1 + ((cheap - 1) * _CHEAP_SHARE + rows - cheap) * self.row_cost

    def note(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        cost = self(rows)
        share = 1 - 1 / cost  # of the time, that the extra rows should have taken
        self._one_row = self._one_row or seconds / cost
        surprise = math.log(seconds / (self._one_row * cost))
        surprise = max(-_MAX_SURPRISE, min(surprise, _MAX_SURPRISE))
        one, row, both = self._variances
        with_one, with_row = one + share * both, both + share * row
        total = with_one + share * with_row + _NOISE
        self._one_row *= math.exp(surprise * with_one / total)
        change = surprise * with_row / total
        change += _RELAXATION * math.log(TYPICAL_ROW_COST / self.row_cost)
        low, high = _ROW_COST_RANGE
        self.row_cost = max(low, min(self.row_cost * math.exp(change), high))
        self._variances = (
            one - with_one**2 / total + _DRIFT,
            min(row - with_row**2 / total + _ROW_DRIFT, _DOUBT),
            both - with_one * with_row / total,
        )
