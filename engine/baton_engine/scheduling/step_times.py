"""What steps cost on this worker, learnt from the clock.

A step of streams with n rows takes time in proportion to `balanced_rows` + n.
"""

import math

_LEARNING_RATE = 0.5
_MOST_SURPRISE = 0.2  # in logarithms; one step that the host interrupted must teach little
_PULL = 0.002  # towards the back end's own figure, or an estimate that stops all drafts would never recover
_MOST_DRIFT = math.log(4)
_SMOOTHING = 0.2


class StepTimes:
    def __init__(self, balanced_rows: int) -> None:
        self.lost_seconds = 0.0  # of a recent step, to other workers on the same cores
        self._prior = balanced_rows
        self._drift = 0.0
        self._row_seconds: float | None = None  # with the cores to itself
        self._last: tuple[int, float] | None = None

    @property
    def balanced_rows(self) -> float:
        """With this many, a step's arithmetic takes as long as what it would do for one row."""
        return self._prior * math.exp(self._drift)

    def seconds(self, rows: int) -> float | None:
        """For a step of streams, once one has been timed."""
        return self._row_seconds and self._row_seconds * (self.balanced_rows + rows)

    def record(self, rows: int, seconds: float, contended: bool) -> None:
        """Only for steps of streams."""
        weight, last = self.balanced_rows + rows, self._last
        self._last = None if contended else (rows, seconds)
        if contended:
            if self._row_seconds is not None:
                lost = max(0.0, seconds - weight * self._row_seconds)
                self.lost_seconds += _SMOOTHING * (lost - self.lost_seconds)
            return
        usual = self._row_seconds or seconds / weight
        self._row_seconds = usual + _SMOOTHING * (seconds / weight - usual)
        if last is not None:
            self._compare(last, (rows, seconds))

    def _compare(self, first: tuple[int, float], second: tuple[int, float]) -> None:
        """Neighbouring steps differ in their rows, and hardly in their contexts or in the host's load."""
        balanced = self.balanced_rows
        before, after = balanced + first[0], balanced + second[0]
        surprise = math.log(second[1] / first[1]) - math.log(after / before)
        surprise = max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE))
        drift = (1 - _PULL) * self._drift + _LEARNING_RATE * surprise * (balanced / after - balanced / before)
        self._drift = max(-_MOST_DRIFT, min(drift, _MOST_DRIFT))
