"""Decides which sequences hold blocks, what each step computes, and when it may start.

Another thread may add and remove sequences while a step computes. It never hands out blocks.
"""

import time
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from baton_engine.batch import Batch, Status
from baton_engine.kv.block_pool import BlockPool
from baton_engine.kv.groups import Span
from baton_engine.scheduler.adapter_slots import AdapterSlots
from baton_engine.scheduler.admission import Admission, Admissions
from baton_engine.scheduler.budget import Demand, StepLimits, share_budget
from baton_engine.scheduler.cost_model import CostModel
from baton_engine.scheduler.isolation import FaultIsolation
from baton_engine.scheduler.queue import RequestQueue
from baton_engine.scheduler.whole_images import WholeImageBudget
from baton_engine.sequence import Sequence
from baton_engine.step import ScheduledStep
from baton_kernels.step import Ints

_PAUSE_FACTOR = 7  # a pause lasts this many times what a step loses to contention
MAX_PACED_STEPS = 64  # for one transfer, so that a very long prompt does not slow every stream


class Scheduler:
    def __init__(
        self,
        batch: Batch,
        pool: BlockPool,
        adapters: AdapterSlots,
        limits: StepLimits,
        cost_model: CostModel,
        block_size: int,
        sees_whole_images: bool = False,
    ) -> None:
        self.num_steps = 0
        self.isolation = FaultIsolation()
        self._batch = batch
        self._pool = pool
        self._adapters = adapters
        self._limits = limits
        self._cost_model = cost_model
        self._queue = RequestQueue()
        self._admission = Admission(batch, self._queue, pool, adapters, limits.max_sequences, block_size)
        self._whole_images = WholeImageBudget() if sees_whole_images else None
        self._paced_until: dict[Sequence, int] = {}  # the step up to which streams yield to its prefill
        self._last_step_time = 0.0

    @property
    def running(self) -> Collection[Sequence]:
        """The sequences that hold blocks."""
        return self._queue.running.keys()

    @property
    def num_waiting(self) -> int:
        return self._queue.num_waiting

    def add(self, sequence: Sequence) -> None:
        assert 0 < sequence.max_blocks() <= self._pool.size
        self._queue.add(sequence)
        self._adapters.on_added(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.preempt(sequence)
        self._queue.remove(sequence)
        sequence.end()

    def preempt(self, sequence: Sequence) -> None:
        """Take its blocks away. It keeps its place in the queue, and its KV is computed again."""
        self._admission.release_blocks(sequence)

    def roll_back(self, sequence: Sequence, position: int) -> None:
        """Discard its KV after this position, or all of it where only that can be done."""
        if not sequence.roll_back(position):
            self.preempt(sequence)

    def admit(self) -> Admissions:
        """Give sequences the blocks for their next chunks."""
        is_unfinished, has_blocks, _ = self._readiness()
        return self._admission.run(self._batch.sequences[is_unfinished & ~has_blocks].tolist())

    def schedule(self, waits_at: Mapping[int, int]) -> ScheduledStep | None:
        """Plan the next step, as if every stream of the step in flight went on.

        `waits_at` has, for some slots, the position of an image that the vision tower has yet to encode.
        """
        batch, limits = self._batch, self._limits
        is_unfinished, has_blocks, targets = self._readiness()
        for slot, position in waits_at.items():
            targets[slot] = min(targets[slot], position)
            is_unfinished[slot] &= batch.num_scheduled_tokens[slot] < position
        slots = self._select(is_unfinished & has_blocks)
        if not len(slots):
            return None
        step = ScheduledStep(batch, slots, targets[slots])
        if (
            len(slots) <= limits.max_sequences
            and step.num_tokens <= limits.max_tokens
            and step.num_output_rows <= limits.max_outputs
        ):
            return step
        groups = map(self._queue.running.__getitem__, step.sequences)
        positions = (step.starts, step.ends - step.num_outputs, step.ends, batch.last_step[slots])
        demands = list(map(Demand, slots.tolist(), groups, *(column.tolist() for column in positions)))
        if self._whole_images:
            ends = self._whole_images.share(
                demands, {each.slot: each.prompt for each in step.sequences}, limits
            )
        else:
            ends = share_budget(demands, limits)
        return ScheduledStep(batch, np.array([*ends]), np.array([*ends.values()]))

    def _readiness(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Ints]:
        """For each slot: whether it has tokens to compute, whether it has their blocks, and their target."""
        batch = self._batch
        scheduled, targets = batch.num_scheduled_tokens, batch.num_target_tokens()
        is_unfinished = (batch.status == Status.RUNNING.value) & (scheduled < targets)
        return (
            is_unfinished,
            batch.capacity >= np.minimum(targets, scheduled + self._limits.max_tokens),
            targets,
        )

    def _select(self, is_ready: NDArray[np.bool_]) -> Ints:
        """Return the slots that the step may draw on. Background sequences run only when no other can."""
        (slots,) = is_ready.nonzero()
        if background := self._queue.running_in_background:
            foreground = np.setdiff1d(slots, [sequence.slot for sequence in background])
            slots = foreground if len(foreground) else slots
        if self.isolation.is_active and len(slots):
            slots = np.array(
                [each.slot for each in self.isolation.select(self._batch.sequences[slots].tolist())]
            )
        return slots

    def allocate_draft(self, sequence: Sequence, num_drafted: int) -> int:
        """Give a draft spare blocks, unless a sequence waits for some. Return how many of its tokens fit."""
        num_spare = 0 if self.num_waiting else self._pool.num_available
        start, end, _ = sequence.unscheduled_span
        span = Span(start, end, min(num_drafted, sequence.max_computed_tokens - end))
        while span.num_drafted and sequence.blocks.num_blocks_lacking(span) > num_spare:
            span = span._replace(num_drafted=span.num_drafted - 1)
        sequence.allocate(span)
        return span.num_drafted

    def mark_launched(self, step: ScheduledStep) -> None:
        self._batch.last_step[step.slots] = self.num_steps + 1

    def mark_concluded(self) -> None:
        self.num_steps += 1
        self._last_step_time = time.monotonic()

    def yield_to_prefill_of(self, sequence: Sequence) -> None:
        """Take note that the KV which this sequence is receiving is computed on our own cores."""
        self._paced_until.setdefault(sequence, self.num_steps + MAX_PACED_STEPS)

    def seconds_to_pause(self, step: ScheduledStep) -> float:
        """Say how long a step of streams should wait while a prefill worker on our cores computes for us.

        The prompts are then done sooner, and the steps that follow read the weights once for more sequences.
        """
        self._paced_until = {
            each: until for each, until in self._paced_until.items() if each.status == Status.RECEIVING
        }
        if self.num_steps >= max(self._paced_until.values(), default=0) or not step.is_decode_only:
            return 0
        if not all(sequence.output for sequence in step.sequences):
            return 0
        return self._last_step_time + _PAUSE_FACTOR * self._cost_model.lost_seconds - time.monotonic()
