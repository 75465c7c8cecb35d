"""Speculation with a model's own multi-token prediction (MTP) head. models/mtp.py has its graph.

The head is a draft model whose every token comes with a hidden state of the target. Only tokens that this
worker has sampled or scored have one, since a prompt's KV may come from a cache or a prefill worker. So a
shadow begins with those, and the head knows the prompt only through the hidden states.
"""

from collections import deque

from baton_engine.engine import Engine
from baton_engine.hooks import StepHooks
from baton_engine.loaded_model import LoadedModel
from baton_engine.sequence import Sequence
from baton_engine.speculation.draft_model import Drafting, DraftModelProposer
from baton_engine.speculation.proposer import StepCost


class _EndPreempted(StepHooks):
    """A shadow that has lost its KV cannot compute it again, since its early hidden states are gone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def on_preempted(self, sequence: Sequence) -> None:
        self._engine.remove(sequence)


class MtpProposer(DraftModelProposer):
    def __init__(self, engine: Engine, target: LoadedModel, max_tokens: int | None) -> None:
        """`engine` must not cache prefixes, because the head's KV depends on more than a shadow's tokens."""
        super().__init__(engine, target, max_tokens)
        self._hooks = _EndPreempted(engine)

    def estimate(self, sequence: Sequence, cost: StepCost, num_pending: int) -> list[float]:
        estimate = super().estimate if sequence.hidden_states else self._ngrams.estimate
        return estimate(sequence, cost, num_pending)

    def _update_shadow(self, own: Drafting, sequence: Sequence, num_wanted: int) -> None:
        """Begin a new shadow if the old one lacks KV for tokens whose hidden states are gone."""
        first_with_state = len(sequence.tokens) - len(sequence.hidden_states)
        if own.shadow and not own.has_failed:
            computed_until = min(own.first_index + own.shadow.num_computed_tokens, own.num_known_tokens)
            if computed_until < first_with_state:
                self._engine.remove(own.shadow)
                own.shadow = None
        if own.shadow is None:
            own.first_index = own.num_known_tokens = first_with_state
        super()._update_shadow(own, sequence, num_wanted)
        if own.shadow:
            own.shadow.hidden_states = deque(sequence.hidden_states)
