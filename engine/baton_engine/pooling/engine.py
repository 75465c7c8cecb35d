"""Runs a pooling model's steps: whole sequences, packed end to end with no padding and no KV cache."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton_engine.pooling.spec import EncoderSequence, EncoderSpec
from baton_kernels.encoder import Encoder, EncoderInputs
from baton_kernels.weights import Floats
from baton_wire.metadata import Fingerprint


class EncoderLimits(NamedTuple):
    max_tokens: int  # in a step, unless its one sequence is longer
    max_sequences: int


@dataclass(frozen=True)
class EncoderEngine:
    """A pooling model on a device. Its callers own the queues, and so decide whose step comes next."""

    spec: EncoderSpec
    encoder: Encoder
    fingerprint: Fingerprint
    limits: EncoderLimits

    def step(self, waiting: deque[EncoderSequence]) -> Floats:
        """Run as many sequences from the front of `waiting` as fit, at least one. Return a row for each.

        Only one thread may be in a step at a time.
        """
        batch = [waiting.popleft()]
        room = self.limits.max_tokens - batch[0].length
        while waiting and waiting[0].length <= room and len(batch) < self.limits.max_sequences:
            room -= waiting[0].length
            batch.append(waiting.popleft())
        weights = [each.pooling_weights for each in batch if each.pooling_weights is not None]
        inputs = EncoderInputs(
            lengths=np.array([each.length for each in batch]),
            ids=np.concatenate([each.ids for each in batch], 1),
            hidden_states=np.concatenate(weights) if weights else None,
        )
        return self.encoder.encode(inputs).copy()  # the back end may reuse its buffer
