"""The persistent batch: the progress of every sequence in the engine, as a struct of arrays.

A sequence keeps one slot in these arrays from its arrival to its end. A step reads and writes them for all
its sequences at once, so Python looks at a single sequence only when it reaches an event.
"""

import heapq
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_kernels.step import Ints

ENDED_SLOT = 0  # never used, so that a sequence that has ended reads zeros from it

_FIRST_SIZE = 16


class Status(IntEnum):
    ENDED = 0
    WAITING = 1  # holds no blocks: it is new, was preempted, or has changed its rope regime
    RECEIVING = 2  # holds blocks, which a prefill worker or the disk is filling
    RUNNING = 3  # holds blocks, which steps fill


def _column() -> Ints:
    return np.zeros(_FIRST_SIZE, np.int64)


class Batch:
    def __init__(self) -> None:
        self.sequences: NDArray[Any] = np.zeros(_FIRST_SIZE, object)
        self.status = _column()

        self.num_tokens = _column()  # of the prompt and the output so far
        self.num_computed_tokens = _column()  # whose KV exists
        self.num_scheduled_tokens = _column()  # whose KV exists once the step in flight has ended
        self.max_computed_tokens = _column()  # no step goes beyond the last output or the rope regime
        self.next_output_index = _column()  # the next token to report: scored if it is given, else sampled

        self.last_token = _column()
        self.last_output_row = _column()  # where the step in flight samples the token after that
        self.rotation = _column()  # the rope regime, as an index into the model's rope tables
        self.adapter_slot = _column()  # the runner's slot with its LoRA adapter, while it holds blocks
        self.images_end = _column()  # where the tokens of its last image end, or 0
        self.rope_shift = _column()  # M-RoPE's position of a token after that, less the token's index
        self.next_event = _column()  # a chunk that ends before this position needs no Python call

        self.capacity = _column()  # the position up to which the sequence has the blocks to compute
        self.headroom = _column()  # the further blocks that it will soon ask for
        self.epoch = _column()  # grows when it loses its blocks, which voids its rows in a step in flight
        self.last_step = _column()

        self._free_slots = list(range(ENDED_SLOT + 1, _FIRST_SIZE))

    def take_slot(self, sequence: object) -> int:
        if not self._free_slots:
            size = len(self.sequences)
            self._free_slots += range(size, 2 * size)
            for name, column in vars(self).items():
                if isinstance(column, np.ndarray):
                    setattr(self, name, np.concatenate([column, np.zeros_like(column)]))
        slot = heapq.heappop(self._free_slots)
        self.sequences[slot] = sequence
        return slot

    def free_slot(self, slot: int) -> None:
        self.sequences[slot], self.status[slot] = None, Status.ENDED
        heapq.heappush(self._free_slots, slot)

    def num_target_tokens(self) -> Ints:
        """Count the tokens that each sequence has to compute, with the one that a step in flight samples."""
        known_or_sampled = np.maximum(self.num_tokens, self.num_scheduled_tokens + 1)
        return np.minimum(known_or_sampled, self.max_computed_tokens)


class Column:
    """An attribute of a sequence that is stored in the batch's array of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, sequence: Any, owner: type) -> int:
        value: int = getattr(sequence.batch, self._name).item(sequence.slot)
        return value

    def __set__(self, sequence: Any, value: int) -> None:
        getattr(sequence.batch, self._name)[sequence.slot] = value
