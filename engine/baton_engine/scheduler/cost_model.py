"""Learns from the clock what a decode step costs on this worker.

A decode step of n rows takes time in proportion to `balanced_rows` + n: reading the weights, and arithmetic.
"""

import math

_LEARNING_RATE = 0.5
_MAX_SURPRISE = 0.2  # in logarithms, so that one step which the host interrupted teaches little
_PULL_TO_PRIOR = 0.002  # without it, an estimate that stops all drafts would never recover
_MAX_DRIFT = math.log(4)
_SMOOTHING = 0.2


class CostModel:
    def __init__(self, balanced_rows: int) -> None:
        """`balanced_rows` is the back end's own figure, from which the estimate starts."""
        self.lost_seconds = 0.0  # what a recent step lost to other workers on the same cores
        self._prior = balanced_rows
        self._drift = 0.0  # the logarithm of the estimate over the prior
        self._row_seconds: float | None = None  # with the cores to itself
        self._previous: tuple[int, float] | None = None  # the last step's rows and seconds

    @property
    def balanced_rows(self) -> float:
        """The batch size at which a step turns compute-bound."""
        return self._prior * math.exp(self._drift)

    def seconds(self, rows: int) -> float | None:
        """Estimate the time of a decode step, once one has been recorded."""
        return self._row_seconds and self._row_seconds * (self.balanced_rows + rows)

    def record(self, rows: int, seconds: float, is_contended: bool) -> None:
        weight, previous = self.balanced_rows + rows, self._previous
        self._previous = None if is_contended else (rows, seconds)
        if is_contended:
            if self._row_seconds is not None:
                lost = max(0.0, seconds - weight * self._row_seconds)
                self.lost_seconds += _SMOOTHING * (lost - self.lost_seconds)
            return
        usual = self._row_seconds or seconds / weight
        self._row_seconds = usual + _SMOOTHING * (seconds / weight - usual)
        if previous is not None:
            self._learn_balance(previous, (rows, seconds))

    def _learn_balance(self, first: tuple[int, float], second: tuple[int, float]) -> None:
        """Compare neighbouring steps, which differ in rows but hardly in contexts or the host's load."""
        balanced = self.balanced_rows
        before, after = balanced + first[0], balanced + second[0]
        surprise = math.log(second[1] / first[1]) - math.log(after / before)
        surprise = max(-_MAX_SURPRISE, min(surprise, _MAX_SURPRISE))
        gradient = surprise * (balanced / after - balanced / before)
        drift = (1 - _PULL_TO_PRIOR) * self._drift + _LEARNING_RATE * gradient
        self._drift = max(-_MAX_DRIFT, min(drift, _MAX_DRIFT))
