"""Decides which sequences get drafts in a step, and how long those are.

While a step is memory-bound, more rows cost little. They go to the guesses that are likeliest to be accepted.
"""

from collections import Counter

from baton_engine.scheduler.budget import StepLimits
from baton_engine.sequence import Sequence
from baton_engine.speculation.proposer import Proposer, StepCost
from baton_engine.step import ScheduledStep

# A draft follows the last token, so a step with drafts cannot be queued ahead. A GPU idles for a fifth of it.
DRAIN_FACTOR = 1.2


def choose_draft_lengths(
    step: ScheduledStep, proposer: Proposer, cost: StepCost, limits: StepLimits
) -> dict[Sequence, int]:
    if cost.rows >= cost.balanced_rows:
        return {}
    must_drain = cost.drain_factor > 1
    if must_drain and not all(sequence.output for sequence in step.sequences):
        return {}  # draining would delay a request's first token
    guesses = [
        (chance, sequence)
        for sequence, end, num_outputs in zip(
            step.sequences, step.ends.tolist(), step.num_outputs.tolist(), strict=True
        )
        if sequence.takes_drafts and num_outputs == 1 and (num_pending := end - len(sequence.tokens)) >= 0
        for chance in proposer.estimate(sequence, cost, num_pending)
    ]
    spare_rows = min(limits.max_tokens - step.num_tokens, limits.max_outputs - step.num_output_rows)
    best = sorted(guesses, key=lambda guess: -guess[0])[:spare_rows]
    if must_drain and not cost.repays_draining([chance for chance, _ in best if chance > cost.min_chance]):
        return {}
    return Counter(sequence for _, sequence in best)
