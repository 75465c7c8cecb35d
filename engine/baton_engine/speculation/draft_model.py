"""Speculation with a small model. It samples with its target's noise and penalties, so they often agree.

The draft model has an engine of its own, in which each of the target's sequences has a shadow. A shadow that
lacks its KV catches up over several steps, and its sequence goes without drafts meanwhile.
"""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from baton_engine.batch import Status
from baton_engine.engine import Engine, LoadedModel
from baton_engine.sequence import Sequence
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.speculation.proposer import MAX_DRAFT_TOKENS, StepCost
from baton_engine.tokens import Prompt

logger = logging.getLogger(__name__)

_MAX_CATCH_UP_RATIO = 16  # tokens to compute for each that the sequence may still sample
_PRIOR_ACCEPTANCE = 0.65  # of a draft token that follows an accepted one
_SEQUENCE_LEARNING_RATE, _WORKER_LEARNING_RATE, _COST_LEARNING_RATE = 0.08, 0.03, 0.1
_RECOVERY_RATE = 0.002
_MIN_SPEEDUP = 1.1  # that repays keeping the draft model's KV


@dataclass(eq=False)
class _Drafting:
    """What the proposer knows about one of the target's sequences."""

    acceptance: float
    shadow: Sequence | None = None
    num_known_tokens: int = 0  # those that the shadow has been given. Its draft follows them
    unchecked_draft: list[int] = field(default_factory=list)
    uses_model: bool = False  # in this step; otherwise it uses n-grams
    has_given_up: bool = False

    @property
    def has_failed(self) -> bool:
        """A shadow never finishes, so it leaves the engine only if it fails, as with NaN."""
        return self.shadow is not None and self.shadow.status == Status.ENDED


class DraftLengthPolicy:
    """Learns how often a draft model is right and what it costs, and so how long its drafts should be."""

    def __init__(self, token_cost: float, max_tokens: int) -> None:
        """`token_cost` is the time of one of its steps, as a share of one of the target's."""
        self.acceptance = _PRIOR_ACCEPTANCE  # over the whole worker. A new sequence's estimate starts here
        self.max_tokens = max_tokens
        self._token_cost = self._prior_token_cost = token_cost

    def chances(self, acceptance: float, cost: StepCost, ngram_chances: list[float]) -> list[float]:
        """Return the chances of the best draft, or none if n-grams or no draft at all would be faster."""
        chances = [acceptance ** (1 + place) for place in range(self.max_tokens)]
        prefixes = (chances[: 1 + place] for place in range(self.max_tokens))
        best = max(prefixes, key=lambda prefix: cost.speedup(prefix, self._token_cost))
        to_beat = max(_MIN_SPEEDUP * cost.drain_factor, cost.speedup(ngram_chances))
        return best if cost.speedup(best, self._token_cost) > to_beat else []

    def learn_acceptance(self, acceptance: float, draft: list[int], sampled: list[int]) -> float:
        """Compare a draft with the tokens that followed, and return the sequence's new estimate."""
        for drafted, token in zip(draft, sampled, strict=False):
            acceptance += _SEQUENCE_LEARNING_RATE * ((drafted == token) - acceptance)
            self.acceptance += _WORKER_LEARNING_RATE * ((drafted == token) - self.acceptance)
            if drafted != token:
                break
        return acceptance

    def learn_cost(self, token_cost: float) -> None:
        self._token_cost += _COST_LEARNING_RATE * (min(token_cost, 2 * self._token_cost) - self._token_cost)

    def recover(self, acceptance: float, cost: StepCost) -> float:
        """Move the estimates towards the priors after a step without a draft, so that one is tried again."""
        self.acceptance += _RECOVERY_RATE / cost.rows * (_PRIOR_ACCEPTANCE - self.acceptance)
        self._token_cost += _RECOVERY_RATE / cost.rows * (self._prior_token_cost - self._token_cost)
        return acceptance + _RECOVERY_RATE * (_PRIOR_ACCEPTANCE - acceptance)


class DraftModelProposer:
    """Asks the draft model whenever that promises more than n-gram speculation does."""

    def __init__(self, engine: Engine, target: LoadedModel, max_tokens: int | None) -> None:
        """`engine` runs the draft model, and must not overlap its steps."""
        size_ratio = engine.spec.encoded_graph.weight_bytes() / target.spec.encoded_graph.weight_bytes()
        self._engine = engine
        self._target = target
        self._policy = DraftLengthPolicy(size_ratio, min(max_tokens or MAX_DRAFT_TOKENS, MAX_DRAFT_TOKENS))
        self._ngrams = NgramProposer()
        self._sequences: dict[Sequence, _Drafting] = {}
        self._ended: deque[_Drafting] = deque()
        self._is_reset_due = False

    def estimate(self, sequence: Sequence, cost: StepCost, num_pending: int) -> list[float]:
        own = self._sequences.setdefault(sequence, _Drafting(self._policy.acceptance))
        if own.unchecked_draft:
            sampled = sequence.tokens.between(own.num_known_tokens, len(sequence.tokens))
            own.acceptance = self._policy.learn_acceptance(own.acceptance, own.unchecked_draft, sampled)
            own.unchecked_draft = []
        of_ngrams = self._ngrams.estimate(sequence, cost, num_pending)[: self._policy.max_tokens]
        of_model = [] if own.has_given_up else self._policy.chances(own.acceptance, cost, of_ngrams)
        own.uses_model = bool(of_model)
        if not own.uses_model:
            own.acceptance = self._policy.recover(own.acceptance, cost)
        return of_model or of_ngrams

    def propose(
        self, lengths: Mapping[Sequence, int], step_seconds: float | None
    ) -> dict[Sequence, list[int]]:
        self.on_idle()
        drafts = self._ngrams.propose(lengths, step_seconds)
        asking = {
            sequence: own for sequence in lengths if (own := self._sequences.get(sequence)) and own.uses_model
        }
        if not asking:
            return drafts
        self._target.runner.on_idle()
        try:
            for sequence, own in asking.items():
                self._update_shadow(own, sequence, lengths[sequence])
            self._take_steps(max(map(lengths.__getitem__, asking)), len(asking), step_seconds)
        except Exception:
            logger.warning("The draft model failed, so these requests go on without it", exc_info=True)
            for own in asking.values():
                self._give_up(own)
        self._engine.runner.on_idle()
        return drafts | {sequence: self._read_draft(own) for sequence, own in asking.items()}

    def _update_shadow(self, own: _Drafting, sequence: Sequence, num_wanted: int) -> None:
        """Replace the shadow's last draft with the tokens that the target has sampled since."""
        assert sequence.max_length and sequence.sampler
        spec, length = self._engine.spec, len(sequence.tokens)
        new_tokens = sequence.tokens.between(own.num_known_tokens, length)
        max_length = min(sequence.max_length, spec.context_limit)
        is_worth_catching_up = 0 < len(new_tokens) <= _MAX_CATCH_UP_RATIO * (max_length - length)
        if own.has_failed or not (is_worth_catching_up and self._engine.in_vocabulary(new_tokens)):
            self._give_up(own)
            return
        if own.shadow is None:
            prompt = Prompt(new_tokens, sequence.prompt.request, sequence.prompt.cache_key)
            own.shadow = self._engine.add_prefill(prompt, spec.rope.regime(max_length))
            own.num_known_tokens, new_tokens = length, []
        sampler = sequence.sampler.for_draft_model(spec.config.vocabulary)
        self._engine.continue_prefill(
            own.shadow, own.num_known_tokens, new_tokens, sampler, min(num_wanted, max_length - length)
        )
        own.num_known_tokens = length

    def _take_steps(self, max_steps: int, num_sequences: int, step_seconds: float | None) -> None:
        started, computed_before, num_steps = time.perf_counter(), self._engine.counters["computed_tokens"], 0
        while num_steps < max_steps and not self._engine.step().idle_seconds:
            num_steps += 1
        num_computed = self._engine.counters["computed_tokens"] - computed_before
        is_catching_up = num_computed > 3 * MAX_DRAFT_TOKENS * num_sequences
        if num_steps and step_seconds and not is_catching_up:
            self._policy.learn_cost((time.perf_counter() - started) / num_steps / step_seconds)

    def _read_draft(self, own: _Drafting) -> list[int]:
        """The two models share a tokenizer, but either may have padded its vocabulary."""
        draft = own.shadow.tokens.between(own.num_known_tokens, len(own.shadow.tokens)) if own.shadow else []
        own.unchecked_draft = list(
            takewhile(lambda token: token < self._target.spec.config.vocabulary, draft)
        )
        return own.unchecked_draft[:]

    def _give_up(self, own: _Drafting) -> None:
        if own.shadow:
            self._engine.remove(own.shadow)
        own.shadow, own.has_given_up = None, True

    def remove(self, sequence: Sequence) -> None:
        self._ngrams.remove(sequence)
        if own := self._sequences.pop(sequence, None):
            self._ended.append(own)

    def reset_prefix_cache(self) -> None:
        self._is_reset_due = True

    def on_idle(self) -> None:
        while self._ended:
            self._give_up(self._ended.popleft())
        if self._is_reset_due:
            self._is_reset_due = False
            self._engine.reset_prefix_cache()
