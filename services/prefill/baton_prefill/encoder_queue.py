"""Decides which sequences an encoder runs in its next step.

Short requests, such as a search's query, go first, in a step without the long ones. So they wait only for
the step that is running. Long requests take turns, a step each, and so do tenants.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

from baton_engine.pooling.engine import EncoderLimits
from baton_wire.encoding import Encode, PackedSequence

_SHORT_TOKENS = 512  # in a whole request
_MAX_OVERTAKING_STEPS = 4  # short requests take this many steps' tokens, and then all go by their turn


@dataclass(eq=False)
class EncoderJob:
    """An attempt on this worker."""

    gateway: bytes
    order: Encode
    turn: int  # when it arrived, or last had a step
    rows: list[bytes] = field(default_factory=list)  # of its first sequences


Batch = list[tuple[EncoderJob, list[PackedSequence]]]


class EncoderQueue:
    def __init__(self, limits: EncoderLimits) -> None:
        self.jobs: dict[str, EncoderJob] = {}  # by attempt
        self._limits = limits
        self._turns = count(1)
        self._tenant_turns: dict[str, int] = {}
        self._num_overtaking_tokens = 0

    def add(self, gateway: bytes, order: Encode) -> None:
        self.jobs.setdefault(order.attempt, EncoderJob(gateway, order, next(self._turns)))

    def next_batch(self) -> Batch:
        """Choose the next sequences of some jobs, as many as fit in a step. There must be a job."""
        favours_short = self._num_overtaking_tokens < _MAX_OVERTAKING_STEPS * self._limits.max_tokens

        def size(job: EncoderJob) -> float:
            is_short = favours_short and job.order.request_tokens <= _SHORT_TOKENS
            return job.order.request_tokens if is_short else math.inf

        queues: defaultdict[str, deque[EncoderJob]] = defaultdict(deque)
        for job in sorted(
            self.jobs.values(), key=lambda job: (job.order.scheduling.priority, size(job), job.turn)
        ):
            queues[job.order.scheduling.tenant].append(job)
        turns = self._tenant_turns = {tenant: self._tenant_turns.get(tenant, 0) for tenant in queues}
        if is_overtaking := any(size(jobs[0]) < math.inf for jobs in queues.values()):
            for jobs in queues.values():
                while jobs and size(jobs[-1]) == math.inf:
                    jobs.pop()
        batch: Batch = []
        num_tokens = num_sequences = 0
        while waiting := [tenant for tenant, jobs in queues.items() if jobs]:
            tenant = min(waiting, key=lambda each: (size(queues[each][0]) == math.inf, turns[each]))
            job, taken = queues[tenant].popleft(), []
            for sequence in job.order.sequences[len(job.rows) :]:
                is_full = num_tokens + sequence.length > self._limits.max_tokens
                if num_sequences and (is_full or num_sequences == self._limits.max_sequences):
                    break
                taken.append(sequence)
                num_tokens, num_sequences = num_tokens + sequence.length, num_sequences + 1
            if not taken:
                break
            if not batch or len(job.rows) + len(taken) == len(job.order.sequences):
                job.turn = turns[tenant] = next(self._turns)  # one that only fills a step keeps its place
            batch.append((job, taken))
        self._num_overtaking_tokens = self._num_overtaking_tokens + num_tokens if is_overtaking else 0
        return batch
