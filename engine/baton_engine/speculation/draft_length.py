"""Decides whether a draft model is worth asking, and after each of its tokens whether it should go on.

A small model mostly knows when it is guessing: the probability that it gives its token is close to the chance
that the target agrees. So a draft runs long through boilerplate, and ends at the first real choice.
"""

import math
from bisect import bisect_right
from copy import deepcopy
from dataclasses import dataclass, field

from baton_engine.speculation.proposer import StepCost
from baton_kernels.step import SampledToken

# A token is classed by the draft model's probability for it. Each class learns its own chance of acceptance.
_CLASS_BOUNDS = tuple(map(math.log, (0.3, 0.6, 0.9)))
_PRIOR_CHANCES = (0.25, 0.5, 0.8, 0.97)
_PRIOR_OVERALL = 0.65
_SEQUENCE_LEARNING_RATE, _WORKER_LEARNING_RATE, _COST_LEARNING_RATE = 0.06, 0.03, 0.1
_RECOVERY_RATE = 0.002
_MIN_SPEEDUP = 1.1  # that repays keeping the draft model's KV


@dataclass
class Acceptance:
    """The chance that a draft token is accepted, given that those before it were."""

    overall: float = _PRIOR_OVERALL  # for a token that is yet to be drafted
    by_class: list[float] = field(default_factory=lambda: list(_PRIOR_CHANCES))

    def of(self, drafted: SampledToken) -> float:
        return self.by_class[bisect_right(_CLASS_BOUNDS, drafted.logprob)]

    def learn(self, drafted: SampledToken, is_accepted: bool, rate: float) -> None:
        self.overall += rate * (is_accepted - self.overall)
        self.by_class[bisect_right(_CLASS_BOUNDS, drafted.logprob)] += rate * (is_accepted - self.of(drafted))


@dataclass
class GrowingDraft:
    """One sequence's draft for one step. Only its first `num_worthwhile` tokens get a row."""

    acceptance: Acceptance
    row_price: float  # the tokens that the sequence would gain in the time of one more row
    step_price: float  # the same for one more step of the draft model
    tokens: list[SampledToken] = field(default_factory=list)
    num_worthwhile: int = 0
    chance: float = 1.0  # that all its tokens are accepted

    def add(self, drafted: SampledToken) -> bool:
        """Take the draft model's next token, and return whether another would pay for its step and row."""
        self.tokens.append(drafted)
        self.chance *= self.acceptance.of(drafted)
        self.num_worthwhile += self.chance > self.row_price
        return self.chance * self.acceptance.overall > self.row_price + self.step_price


class DraftLengthPolicy:
    """Learns how often a draft model is right and what it costs, and so how long its drafts should be."""

    def __init__(self, token_cost: float, max_tokens: int) -> None:
        """`token_cost` is the time of one of its steps, as a share of one of the target's."""
        self.max_tokens = max_tokens
        self._acceptance = Acceptance()  # over the whole worker
        self._token_cost = self._prior_token_cost = token_cost

    def first_estimate(self) -> Acceptance:
        """A new sequence starts from the worker's experience."""
        return deepcopy(self._acceptance)

    def chances(self, acceptance: Acceptance) -> list[float]:
        """For each prefix of the longest draft, return the chance that it is accepted."""
        return [acceptance.overall ** (1 + place) for place in range(self.max_tokens)]

    def begin(
        self, acceptance: Acceptance, cost: StepCost, ngram_chances: list[float]
    ) -> GrowingDraft | None:
        """Start a draft, unless n-grams or no draft at all would be faster."""
        chances = self.chances(acceptance)
        speedup = max(cost.speedup(chances[: 1 + place], self._token_cost) for place in range(len(chances)))
        if speedup > max(_MIN_SPEEDUP * cost.drain_factor, cost.speedup(ngram_chances)):
            return GrowingDraft(acceptance, speedup * cost.row_share, speedup * self._token_cost)
        # Move the estimates towards the priors, so that the draft model is tried again some time.
        acceptance.overall += _RECOVERY_RATE * (_PRIOR_OVERALL - acceptance.overall)
        self._acceptance.overall += _RECOVERY_RATE / cost.rows * (_PRIOR_OVERALL - self._acceptance.overall)
        self._token_cost += _RECOVERY_RATE / cost.rows * (self._prior_token_cost - self._token_cost)
        return None

    def learn_acceptance(self, draft: GrowingDraft, sampled: list[int]) -> None:
        """Compare a draft with the tokens that followed, whether or not all of it got rows."""
        for drafted, token in zip(draft.tokens, sampled, strict=False):
            draft.acceptance.learn(drafted, drafted.token == token, _SEQUENCE_LEARNING_RATE)
            self._acceptance.learn(drafted, drafted.token == token, _WORKER_LEARNING_RATE)
            if drafted.token != token:
                break

    def learn_cost(self, token_cost: float) -> None:
        self._token_cost += _COST_LEARNING_RATE * (min(token_cost, 2 * self._token_cost) - self._token_cost)
