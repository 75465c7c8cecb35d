"""Decides which LoRA adapter is in which of the runner's slots.

A sequence takes its adapter's slot when it is admitted, and keeps it for as long as it holds blocks. An
adapter stays after that, until its slot is the least recently used one and another adapter needs it.

When all slots are busy, the oldest sequence that finds none claims one. Those that had arrived by then may
still use that slot, so that they run as a batch. Later ones may not, so it drains and nothing starves.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

from baton_engine.adapters.adapter import Adapter
from baton_engine.batch import Status
from baton_engine.sequence import Sequence
from baton_kernels.backend import Runner
from baton_kernels.step import Ints


class _Claim(NamedTuple):
    sequence: Sequence
    slot: int
    last_arrival: int  # of the sequences that may use the slot


class AdapterSlots:
    def __init__(self, num_slots: int, in_flight: Callable[[], Collection[int]]) -> None:
        """`in_flight` returns the slots that the steps in flight read."""
        self._in_flight = in_flight
        self._digests = OrderedDict.fromkeys(range(1, num_slots + 1), "")  # least recently used first
        self._slot_of: dict[str, int] = {}  # by digest
        self._num_users: Counter[int] = Counter()
        self._unloaded: dict[int, Adapter] = {}  # given a slot, but not yet handed to the runner
        self._claim: _Claim | None = None
        self._last_arrival = 0

    def on_added(self, sequence: Sequence) -> None:
        self._last_arrival = sequence.arrival

    def can_take(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence could have the slot that it needs now. If not, it may claim one."""
        if sequence.prompt.adapter is None:
            return True
        if self._claim and self._claim.sequence.status != Status.WAITING:
            self._claim = None  # it was cancelled
        if self._find(sequence):
            return True
        if self._claim is None:
            slot = min(self._digests, key=self._num_users.__getitem__)
            self._claim = _Claim(sequence, slot, self._last_arrival)
        elif sequence.arrival < self._claim.sequence.arrival:
            self._claim = self._claim._replace(sequence=sequence)
        return False

    def take(self, sequence: Sequence) -> None:
        if (adapter := sequence.prompt.adapter) is None:
            return
        slot = self._find(sequence)
        assert slot
        if self._digests[slot] != adapter.digest:
            self._slot_of.pop(self._digests[slot], None)
            self._digests[slot], self._slot_of[adapter.digest] = adapter.digest, slot
            self._unloaded[slot] = adapter
        if self._claim and self._claim.sequence is sequence:
            self._claim = None
        self._num_users[slot] += 1
        sequence.adapter_slot = slot

    def release(self, sequence: Sequence) -> None:
        if slot := sequence.adapter_slot:
            self._num_users[slot] -= 1
            self._digests.move_to_end(slot)
            sequence.adapter_slot = 0

    def load(self, slots: Ints, runner: Runner) -> None:
        """Give the runner the new adapters among a step's slots.

        One that fails to load is tried again only by its own sequences, which are then found to be to blame.
        """
        for slot in [slot for slot in self._unloaded if slot in slots]:
            runner.load_adapter(slot, self._unloaded[slot].matrices)
            del self._unloaded[slot]

    def _find(self, sequence: Sequence) -> int | None:
        """Return the slot that has the sequence's adapter, or else one that can be replaced."""
        claim = self._claim
        barred = claim.slot if claim and sequence.arrival > claim.last_arrival else None
        if slot := self._slot_of.get(sequence.prompt.cache_key.adapter):
            return None if slot == barred else slot
        unused = (slot for slot in self._digests if not self._num_users[slot] and slot != barred)
        return next((slot for slot in unused if slot not in self._in_flight()), None)
