"""What a step of several rows costs on this machine, in steps of one row."""

import math

# Up to a few rows, a step is bound by reading the weights; after that, by arithmetic.
_CHEAP_ROWS = 4
_HIDDEN_SHARE, _MOST_HIDDEN = 0.5, 0.06  # what reading hides of such a row's cost
_TYPICAL_ROW_COST = 0.12
_ROW_COST_RANGE = (0.02, 2.0)
_RELAXATION = 0.003

# Variances, as shares of a time or a cost.
_NOISE = 0.1**2  # of one step's time
_DOUBT = 0.5**2  # of one row's time, before anything is known
_DRIFT, _ROW_DRIFT = 0.03**2, 0.015**2  # what a step adds to those of the two costs
# Of the row cost itself, at first and at most. On an old processor it is four times the typical.
_ROW_DOUBT = 0.3**2
_MAX_SURPRISE = 2.5  # in standard deviations: a step that was descheduled teaches little


class StepCost:
    """Fits seconds = one_row * (1 + row_cost * extra rows) to the steps as they are timed.

    It is a Kalman filter over log(one_row) and row_cost, so it learns fast while it knows little.
    """

    def __init__(self) -> None:
        self.row_cost = _TYPICAL_ROW_COST
        self._one_row: float | None = None
        self._variances = _DOUBT, _ROW_DOUBT, 0.0  # of one_row, of row_cost, and their covariance

    def __call__(self, rows: float) -> float:
        hidden = min(self.row_cost * _HIDDEN_SHARE, _MOST_HIDDEN)
        return 1 + (rows - 1) * self.row_cost - (min(rows, _CHEAP_ROWS) - 1) * hidden

    def note(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        cost = self(rows)
        slope = (cost - 1) / (self.row_cost * cost)  # of the log time, against the row cost
        self._one_row = self._one_row or seconds / cost
        one, row, both = self._variances
        with_one, with_row = one + slope * both, both + slope * row
        total = with_one + slope * with_row + _NOISE
        most = _MAX_SURPRISE * math.sqrt(total)
        surprise = max(-most, min(math.log(seconds / (self._one_row * cost)), most))
        self._one_row *= math.exp(surprise * with_one / total)
        low, high = _ROW_COST_RANGE
        self.row_cost = max(low, min(self.row_cost + surprise * with_row / total, high))
        self._variances = (
            one - with_one**2 / total + _DRIFT,
            min(row - with_row**2 / total + _ROW_DRIFT * self.row_cost**2, _ROW_DOUBT),
            both - with_one * with_row / total,
        )

    def relax(self, trial_cost: float) -> None:
        """Moves towards the typical cost, so that guessing is tried again after a bad spell.

        The more steps such a trial would cost, the longer it waits.
        """
        self.row_cost *= (_TYPICAL_ROW_COST / self.row_cost) ** (_RELAXATION / (1 + trial_cost))
