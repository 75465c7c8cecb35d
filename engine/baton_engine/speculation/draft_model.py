"""Speculation with a small model. It samples with its target's noise and penalties, so they often agree.

The draft model has an engine of its own, in which each of the target's sequences has a shadow. A shadow that
lacks its KV catches up over several steps, and its sequence goes without drafts meanwhile.
"""

import logging
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile

from baton_engine.batch import Status
from baton_engine.engine import Engine
from baton_engine.hooks import StepHooks
from baton_engine.loaded_model import LoadedModel
from baton_engine.sequence import Sequence
from baton_engine.speculation.draft_length import Acceptance, DraftLengthPolicy, GrowingDraft
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.speculation.proposer import MAX_DRAFT_TOKENS, StepCost
from baton_engine.tokens import Prompt

logger = logging.getLogger(__name__)

_MAX_CATCH_UP_RATIO = 16  # tokens to compute for each that the sequence may still sample
_MAX_CATCH_UP_STEPS = 3  # full steps of the draft model, for which the target's streams may be kept waiting


@dataclass(eq=False)
class Drafting:
    """What the proposer knows about one of the target's sequences."""

    acceptance: Acceptance
    shadow: Sequence | None = None
    first_index: int = 0  # that of the shadow's first token, in the target's sequence
    num_known_tokens: int = 0  # the shadow has been given those up to here. Its draft follows them
    draft: GrowingDraft | None = None  # of the latest step, unless that used n-grams
    has_given_up: bool = False

    @property
    def has_failed(self) -> bool:
        """A shadow never finishes, so it leaves the engine only if it fails, as with NaN."""
        return self.shadow is not None and self.shadow.status == Status.ENDED


class DraftModelProposer:
    """Asks the draft model whenever that promises more than n-gram speculation does."""

    def __init__(self, engine: Engine, target: LoadedModel, max_tokens: int | None) -> None:
        """`engine` runs the draft model, and must not overlap its steps."""
        size_ratio = engine.spec.encoded_graph.weight_bytes() / target.spec.encoded_graph.weight_bytes()
        self._engine = engine
        self._target = target
        self._policy = DraftLengthPolicy(size_ratio, min(max_tokens or MAX_DRAFT_TOKENS, MAX_DRAFT_TOKENS))
        self._ngrams = NgramProposer()
        self._sequences: dict[Sequence, Drafting] = {}
        self._ended: deque[Drafting] = deque()
        self._is_reset_due = False
        self._hooks = StepHooks()

    def estimate(self, sequence: Sequence, cost: StepCost, num_pending: int) -> list[float]:
        if not (own := self._sequences.get(sequence)):
            own = self._sequences[sequence] = Drafting(self._policy.first_estimate())
        if own.draft and own.draft.tokens:
            sampled = sequence.tokens.between(own.num_known_tokens, len(sequence.tokens))
            self._policy.learn_acceptance(own.draft, sampled)
        of_ngrams = self._ngrams.estimate(sequence, cost, num_pending)[: self._policy.max_tokens]
        own.draft = None if own.has_given_up else self._policy.begin(own.acceptance, cost, of_ngrams)
        return self._policy.chances(own.acceptance) if own.draft else of_ngrams

    def propose(
        self, lengths: Mapping[Sequence, int], step_seconds: float | None
    ) -> dict[Sequence, list[int]]:
        self.on_idle()
        drafts = self._ngrams.propose(lengths, step_seconds)
        asking = {
            sequence: own for sequence in lengths if (own := self._sequences.get(sequence)) and own.draft
        }
        if not asking:
            return drafts
        self._target.runner.on_idle()
        try:
            for sequence, own in asking.items():
                self._update_shadow(own, sequence, lengths[sequence])
            self._take_steps(asking.values(), max(map(lengths.__getitem__, asking)), step_seconds)
        except Exception:
            logger.warning("The draft model failed, so these requests go on without it", exc_info=True)
            for own in asking.values():
                self._give_up(own)
        self._engine.runner.on_idle()
        return drafts | {sequence: self._read_draft(own.draft) for sequence, own in asking.items()}

    def _update_shadow(self, own: Drafting, sequence: Sequence, num_wanted: int) -> None:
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
        sampler = sequence.sampler.for_draft_model(spec.config.vocabulary, own.first_index)
        index, num_new = own.num_known_tokens - own.first_index, min(num_wanted, max_length - length)
        self._engine.continue_prefill(own.shadow, index, new_tokens, sampler, num_new)
        own.num_known_tokens = length

    def _take_steps(self, asking: Collection[Drafting], max_steps: int, step_seconds: float | None) -> None:
        """Run the draft model until no draft is worth going on with."""
        engine, drafts = self._engine, {own.shadow: own.draft for own in asking}
        started, computed_before = time.perf_counter(), engine.counters["computed_tokens"]
        num_steps = num_computed = 0
        while num_steps < max_steps and num_computed < _MAX_CATCH_UP_STEPS * engine.limits.max_tokens:
            if (output := engine.step(self._hooks)).idle_seconds:
                break
            for token in output.tokens:
                if not ((draft := drafts.get(token.sequence)) and draft.add(token.sampled)):
                    token.sequence.pause()
            num_steps, num_computed = num_steps + 1, engine.counters["computed_tokens"] - computed_before
        is_catching_up = num_computed > 3 * MAX_DRAFT_TOKENS * len(asking)
        if num_steps and step_seconds and not is_catching_up:
            self._policy.learn_cost((time.perf_counter() - started) / num_steps / step_seconds)

    def _read_draft(self, draft: GrowingDraft | None) -> list[int]:
        """The two models share a tokenizer, but either may have padded its vocabulary."""
        tokens = [each.token for each in draft.tokens[: draft.num_worthwhile]] if draft else []
        return list(takewhile(lambda token: token < self._target.spec.config.vocabulary, tokens))

    def _give_up(self, own: Drafting) -> None:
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
