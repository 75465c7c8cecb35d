"""A worker's sequences, grouped by request: which of them wait, and which hold blocks."""

from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from baton_engine.batch import Status
from baton_engine.sequence import Sequence
from baton_engine.tokens import Prompt

Tenant = str | None  # None for background work


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request, which is the unit of fairness. Background sequences form one group."""

    arrival: int
    tenant: Tenant
    priority: int
    num_overtakings: int = 0  # by more urgent requests, while it was its tenant's oldest waiting one
    waiting: dict[Prompt, list[Sequence]] = field(default_factory=dict)  # each list has the oldest first
    running: dict[Sequence, None] = field(default_factory=dict)

    @property
    def is_background(self) -> bool:
        return self.tenant is None


def _group_name(sequence: Sequence) -> str | None:
    return None if sequence.is_background else sequence.prompt.request


class RequestQueue:
    def __init__(self) -> None:
        self.running: dict[Sequence, SequenceGroup] = {}  # the sequences that hold blocks
        self.num_running: Counter[Tenant] = Counter()
        self.num_waiting = 0
        self._groups: dict[str | None, SequenceGroup] = {}
        self._arrivals = count()

    def __iter__(self) -> Iterator[SequenceGroup]:
        """Yield the groups, oldest first."""
        return iter(self._groups.values())

    @property
    def running_in_background(self) -> list[Sequence]:
        return list(self._groups[None].running) if None in self._groups else []

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        if (name := _group_name(sequence)) not in self._groups:
            scheduling = sequence.prompt.scheduling
            tenant = None if sequence.is_background else scheduling.tenant
            self._groups[name] = SequenceGroup(sequence.arrival, tenant, scheduling.priority)
        self._enqueue(sequence)

    def admit(self, sequence: Sequence) -> None:
        group = self._dequeue(sequence)
        group.running[sequence] = None
        self.running[sequence] = group
        self.num_running[group.tenant] += 1
        sequence.status = Status.RUNNING

    def preempt(self, sequence: Sequence) -> None:
        """Move a running sequence back to the place that its arrival gave it."""
        group = self.running.pop(sequence)
        del group.running[sequence]
        self.num_running[group.tenant] -= 1
        if not self.num_running[group.tenant]:
            del self.num_running[group.tenant]
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a waiting sequence out for good."""
        group = self._dequeue(sequence)
        if not (group.waiting or group.running):
            del self._groups[_group_name(sequence)]

    def _enqueue(self, sequence: Sequence) -> None:
        choices = self._groups[_group_name(sequence)].waiting.setdefault(sequence.prompt, [])
        insort(choices, sequence, key=lambda choice: choice.arrival)
        sequence.status = Status.WAITING
        self.num_waiting += 1

    def _dequeue(self, sequence: Sequence) -> SequenceGroup:
        group = self._groups[_group_name(sequence)]
        group.waiting[sequence.prompt].remove(sequence)
        if not group.waiting[sequence.prompt]:
            del group.waiting[sequence.prompt]
        self.num_waiting -= 1
        return group
