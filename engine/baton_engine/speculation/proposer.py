"""The interface of whatever guesses draft tokens, and what a guess must be worth to get a row."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from baton_engine.sequence import Sequence

MAX_DRAFT_TOKENS = 15

_MARGIN_ROWS = 1.0  # for sampling a draft's row, and for an estimate that is too hopeful


class StepCost(NamedTuple):
    """The cost of a step without drafts. Its time is in proportion to `balanced_rows` + `rows`."""

    rows: int
    balanced_rows: float
    drain_factor: float = 1.0  # how many times longer a step takes when it cannot overlap its neighbours

    @property
    def min_chance(self) -> float:
        """The chance of acceptance above which a draft's row raises the tokens per second."""
        return (self.rows + _MARGIN_ROWS) / (self.rows + self.balanced_rows)

    @property
    def row_share(self) -> float:
        """The share of the step's time that one more row for each sequence would add."""
        return self.rows / (self.rows + self.balanced_rows)

    def speedup(self, chances: list[float], token_cost: float = 0.0) -> float:
        """Estimate the gain if each row had such a draft, and a draft token took `token_cost` of a step."""
        slowdown = 1 + len(chances) * (token_cost + self.row_share)
        return (1 + sum(chances)) / slowdown

    def repays_draining(self, chances: list[float]) -> bool:
        """Whether a step with these draft rows gives more tokens per second than an overlapped one."""
        slowdown = 1 + len(chances) / (self.rows + self.balanced_rows)
        return 1 + sum(chances) / self.rows > slowdown * self.drain_factor


class Proposer(Protocol):
    def estimate(self, sequence: Sequence, cost: StepCost, num_pending: int) -> list[float]:
        """For each token that it may draft, return the chance that it and all before it are accepted.

        A step in flight is sampling `num_pending` more tokens, and the draft would follow those.
        """

    def propose(
        self, lengths: Mapping[Sequence, int], step_seconds: float | None
    ) -> dict[Sequence, list[int]]:
        """Write drafts of at most these lengths, for a step that takes `step_seconds` without them."""

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended. Another thread may call this while `propose` runs."""

    def reset_prefix_cache(self) -> None:
        """Forget what ended sequences have left. Another thread may call this too."""

    def on_idle(self) -> None:
        """Tidy up between steps."""
