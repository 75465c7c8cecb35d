"""Adds a proposer's drafts to the steps that the scheduler plans, and counts the time that they save."""

from collections import Counter

from baton_engine.hooks import StepHooks
from baton_engine.loaded_model import LoadedModel
from baton_engine.scheduler.cost_model import CostModel
from baton_engine.scheduler.scheduler import Scheduler
from baton_engine.speculation.policy import DRAIN_FACTOR, choose_draft_lengths
from baton_engine.speculation.proposer import Proposer, StepCost
from baton_engine.step import ScheduledStep


class Drafter:
    def __init__(
        self,
        proposer: Proposer,
        model: LoadedModel,
        scheduler: Scheduler,
        cost_model: CostModel,
        counters: Counter[str],
        overlaps: bool,
    ) -> None:
        self._proposer = proposer
        self._model = model
        self._scheduler = scheduler
        self._cost_model = cost_model
        self._counters = counters
        self._drain_factor = DRAIN_FACTOR if overlaps else 1

    def add_drafts(self, step: ScheduledStep, has_earlier: bool, hooks: StepHooks) -> ScheduledStep | None:
        """Return the step with drafts, or no step if an earlier one must end before they are written."""
        if self._scheduler.isolation.is_active:
            return step
        if self._model.spec.cache.state_blocks and self._scheduler.num_waiting:
            return step  # each draft token would need blocks for a state, and those who wait come first
        cost = StepCost(step.num_tokens, self._cost_model.balanced_rows, self._drain_factor)
        if not (lengths := choose_draft_lengths(step, self._proposer, cost, self._model.limits)):
            return step
        if has_earlier:
            return None
        with hooks.computing():
            drafts = self._proposer.propose(lengths, self._cost_model.seconds(len(step.sequences)))
        return step.with_drafts(
            {
                sequence: draft[: self._scheduler.allocate_draft(sequence, len(draft))]
                for sequence, draft in drafts.items()
                if sequence.holds_blocks
            }
        )

    def count_time(self, step: ScheduledStep, seconds: float) -> None:
        """Count how long a step with drafts took, and how long plain steps would take for its tokens."""
        rows = len(step.sequences)
        if usual_seconds := self._cost_model.seconds(rows):
            replaced = usual_seconds / self._drain_factor * (1 + step.num_accepted_tokens / rows)
            self._counters["speculative_microseconds"] += round(1e6 * seconds)
            self._counters["replaced_microseconds"] += round(1e6 * replaced)
