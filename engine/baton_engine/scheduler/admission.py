"""Decides which sequences hold blocks: it admits waiting ones, and preempts running ones in a full pool.

Tenants take turns, and so do the requests of each. So a tenant with a thousand requests has no more right to
the worker than one with a single request, and likewise a request with a thousand choices. Smaller requests
may backfill, but never starve the head of the queue.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from baton_engine.batch import Batch, Status
from baton_engine.kv.block_pool import BlockPool
from baton_engine.kv.block_tables import CacheHit
from baton_engine.scheduler.adapter_slots import AdapterSlots
from baton_engine.scheduler.queue import RequestQueue, SequenceGroup, Tenant
from baton_engine.scheduler.turns import Turns
from baton_engine.sequence import HEADROOM_BLOCKS, Sequence

_SMALL_POOL_SHARE = 1 / 8  # a sequence up to this size need not wait behind a large one
_MAX_LOOKUPS_PER_STEP = 32_768  # blocks, so that long cached prompts delay no heartbeat
_MAX_WAIT_RATIO = 4  # a prompt waits for one with the same prefix, unless that has this many times more to do


class Admissions(NamedTuple):
    admitted: list[Sequence]
    preempted: list[Sequence]


class RunningStats:
    """What admission needs to know about the running sequences. It is counted once, and then kept current."""

    def __init__(self, batch: Batch, queue: RequestQueue, block_size: int) -> None:
        is_prefilling = (batch.status >= Status.RECEIVING) & (
            batch.num_target_tokens() - batch.num_computed_tokens >= block_size
        )
        self.headroom = int(batch.headroom.sum())
        # These three leave out the background.
        self.prefilling = [each for each in batch.sequences[is_prefilling] if not each.is_background]
        self._groups: defaultdict[Tenant, set[SequenceGroup]] = defaultdict(set)
        for group in queue.running.values():
            self._groups[group.tenant].add(group)
        self._groups.pop(None, None)
        self._num_sequences = len(queue.running) - len(queue.running_in_background)

    def add(self, sequence: Sequence, group: SequenceGroup) -> None:
        self.headroom += sequence.headroom
        if not group.is_background:
            self._groups[group.tenant].add(group)
            self._num_sequences += 1
            if sequence.num_target_tokens - sequence.num_computed_tokens >= sequence.block_size:
                self.prefilling.append(sequence)

    def has_room_for(self, group: SequenceGroup, max_sequences: int) -> bool:
        """A request may have its share of the batch even while earlier ones have more than theirs.

        Its tenant's share is divided among the requests that are at least as urgent as this one.
        """
        if group.is_background:
            return self._num_sequences + len(group.running) < max_sequences
        if self._num_sequences < max_sequences:
            return True
        rivals = self._groups.get(group.tenant, set())
        if self._num_sequences < 2 * max_sequences:  # or ever lower priorities would swell the batch
            rivals = {rival for rival in rivals if rival.priority <= group.priority}
        tenant_share = max_sequences // (len(self._groups) + (group.tenant not in self._groups))
        return len(group.running) < tenant_share // (len(rivals) + (group not in rivals))


class Admission:
    def __init__(
        self,
        batch: Batch,
        queue: RequestQueue,
        pool: BlockPool,
        adapters: AdapterSlots,
        max_sequences: int,
        block_size: int,
    ) -> None:
        self._batch = batch
        self._queue = queue
        self._pool = pool
        self._adapters = adapters
        self._max_sequences = max_sequences
        self._block_size = block_size
        self._max_small_blocks = int(pool.size * _SMALL_POOL_SHARE)
        # For a sequence that waits for a shared prefix: the sequence that computes it, and where it ends.
        self._awaited: dict[Sequence, tuple[Sequence, int]] = {}

    def release_blocks(self, sequence: Sequence) -> None:
        self._awaited.pop(sequence, None)
        if sequence.holds_blocks:
            sequence.release_blocks()
            self._adapters.release(sequence)
            self._queue.preempt(sequence)

    def run(self, growing: list[Sequence]) -> Admissions:
        """Give blocks to the running sequences that lack them, and then to waiting ones."""
        changes = Admissions([], [])
        for sequence in growing:
            self._grow(sequence, changes)
        if self._queue.num_waiting:
            self._admit_waiting(changes)
        return changes

    def _grow(self, sequence: Sequence, changes: Admissions) -> None:
        span = sequence.unscheduled_span
        while sequence.holds_blocks:
            if sequence.blocks.num_blocks_lacking(span) <= self._pool.num_available:
                sequence.allocate(span)
                return
            if span.start > sequence.num_computed_tokens:
                return  # it skips a step, since blocks may come free when the step in flight ends
            self._preempt_youngest(max(self._queue.running.values(), key=self._preemption_order), changes)

    def _preemption_order(self, group: SequenceGroup) -> tuple[int, ...]:
        num_running = self._queue.num_running[group.tenant]
        return group.is_background, num_running, group.priority, len(group.running), group.arrival

    def _preempt_youngest(self, group: SequenceGroup, changes: Admissions) -> None:
        youngest = max(group.running, key=lambda sequence: sequence.arrival)
        self.release_blocks(youngest)
        if youngest in changes.admitted:
            changes.admitted.remove(youngest)
        else:
            changes.preempted.append(youngest)

    def _admit_waiting(self, changes: Admissions) -> None:
        stats = RunningStats(self._batch, self._queue, self._block_size)
        turns = Turns(self._queue)
        candidates: dict[SequenceGroup, Iterator[Sequence]] = {}
        blocked, backfill_blocks = None, 0  # once a request does not fit, younger ones get this many
        num_lookups = 0
        while turns and num_lookups < _MAX_LOOKUPS_PER_STEP:
            group = turns.head
            if not stats.has_room_for(group, self._max_sequences):
                turns.skip_tenant()
                continue
            if blocked and (group.is_background or backfill_blocks <= 0):
                return
            if blocked and (group.running or group.arrival < blocked.arrival):
                turns.skip_request()
                continue
            if group not in candidates:
                candidates[group] = self._candidates(group)
            sequence = next(candidates[group], None)
            if sequence is None or (blocked and sequence.max_blocks() > backfill_blocks):
                turns.skip_request()
                continue
            hit = sequence.blocks.find_cached(sequence.num_cacheable_tokens, _lent_blocks(sequence, group))
            num_lookups += hit.num_tokens // self._block_size
            if self._begins_to_wait_for_prefix(sequence, hit, stats):
                continue
            if self._fits(sequence, hit, stats):
                sequence.resume(hit)
                self._adapters.take(sequence)
                self._queue.admit(sequence)
                stats.add(sequence, group)
                changes.admitted.append(sequence)
                turns.on_admitted()
                backfill_blocks -= sequence.max_blocks()
            elif victim := self._victim_for(group, sequence):
                self._preempt_youngest(victim, changes)
                stats = RunningStats(self._batch, self._queue, self._block_size)
                candidates.clear()
            elif blocked:
                return
            else:
                blocked, backfill_blocks = group, self._backfill_blocks(group, sequence)
                turns.skip_request()

    def _candidates(self, group: SequenceGroup) -> Iterator[Sequence]:
        """Yield each prompt's choices in order, until one must wait for another's KV or an adapter slot."""
        for choices in list(group.waiting.values()):
            while (
                choices
                and not _waits_for_sibling(choices[0], group)
                and not self._still_waits(choices[0])
                and self._adapters.can_take(choices[0])
            ):
                yield choices[0]

    def _still_waits(self, sequence: Sequence) -> bool:
        if sequence in self._awaited:
            other, end = self._awaited[sequence]
            if other.holds_blocks and other.num_computed_tokens < end:
                return True
            del self._awaited[sequence]
        return False

    def _begins_to_wait_for_prefix(self, sequence: Sequence, hit: CacheHit, stats: RunningStats) -> bool:
        """Wait if another sequence is about to publish the next block, so that a prefix is computed once."""
        block_end = hit.num_tokens + self._block_size
        if not self._pool.caching or block_end > sequence.num_cacheable_tokens:
            return False
        max_wait = _MAX_WAIT_RATIO * (sequence.num_target_tokens - hit.num_tokens)
        wanted = sequence.tokens.prefix_hash(block_end)
        for other in stats.prefilling:
            computed, target = other.num_computed_tokens, other.num_target_tokens
            if computed < block_end <= target <= computed + max_wait and (
                other.tokens.prefix_hash(block_end) == wanted
            ):
                end = _common_prefix_length(sequence, other)
                self._awaited[sequence] = other, end
                other.blocks.checkpoint_positions.add(end)
                return True
        return False

    def _fits(self, sequence: Sequence, hit: CacheHit, stats: RunningStats) -> bool:
        cached = [*chain.from_iterable(hit.blocks)]
        num_needed = sequence.max_blocks(with_headroom=True) - len(cached) + stats.headroom
        return not self._queue.running or self._pool.can_take(cached, num_needed)

    def _victim_for(self, group: SequenceGroup, sequence: Sequence) -> SequenceGroup | None:
        """Choose whom a newcomer preempts: background work or, if it is small, one that has too much."""
        rivals = dict.fromkeys(self._queue.running.values())
        background = next((rival for rival in rivals if rival.is_background), None)
        if background and not group.is_background:
            return background
        if group.running or group.is_background or sequence.max_blocks() > self._max_small_blocks:
            return None
        if outranked := [rival for rival in rivals if self._outranks(group, rival)]:
            return max(outranked, key=self._preemption_order)
        peers = (rival for rival in rivals if not self._outranks(rival, group))
        held = {rival: _num_own_blocks(rival) for rival in peers if len(rival.running) > 1}
        large = (rival for rival in held if held[rival] > self._max_small_blocks)
        return max(large, key=held.__getitem__, default=None)

    def _outranks(self, group: SequenceGroup, rival: SequenceGroup) -> bool:
        if group.tenant == rival.tenant:
            return group.priority < rival.priority
        return self._queue.num_running[group.tenant] + 1 < self._queue.num_running[rival.tenant]

    def _backfill_blocks(self, group: SequenceGroup, sequence: Sequence) -> int:
        """Count the blocks that later requests may take, so that `sequence` fits once older ones end."""
        taken = sum(_num_own_blocks(other) for other in self._queue if other.arrival > group.arrival)
        spare = self._pool.size - sequence.max_blocks(with_headroom=True)
        return min(self._max_small_blocks, spare // (1 + HEADROOM_BLOCKS)) - taken  # they need headroom too


def _num_own_blocks(group: SequenceGroup) -> int:
    return sum(sequence.blocks.num_own_blocks for sequence in group.running)


def _num_shared_tokens(sequence: Sequence) -> int:
    """Count the tokens in whole blocks before the prompt's last token, which each choice computes itself."""
    return (len(sequence.prompt.tokens) - 1) // sequence.block_size * sequence.block_size


def _siblings(sequence: Sequence, group: SequenceGroup) -> Iterator[Sequence]:
    """Yield the running choices of the same prompt, in the same rope regime."""
    prompt, regime = sequence.prompt, sequence.tokens.regime
    return (other for other in group.running if other.prompt is prompt and other.tokens.regime == regime)


def _lent_blocks(sequence: Sequence, group: SequenceGroup) -> list[int]:
    """Return the prompt's blocks if a sibling has computed them. This works without prefix caching too."""
    shared = _num_shared_tokens(sequence)
    lenders = (other for other in _siblings(sequence, group) if other.num_computed_tokens >= shared)
    lender = next(lenders, None) if shared <= sequence.num_cacheable_tokens else None
    return lender.blocks.entry_blocks(0, range(shared // sequence.block_size)) if lender else []


def _waits_for_sibling(sequence: Sequence, group: SequenceGroup) -> bool:
    """Whether a sibling is computing the prompt, and none has finished it."""
    shared = _num_shared_tokens(sequence)
    siblings = list(_siblings(sequence, group))
    return bool(siblings) and all(other.num_computed_tokens < shared for other in siblings)


def _common_prefix_length(waiting: Sequence, other: Sequence) -> int:
    """Count the tokens in the whole blocks that both sequences begin with."""
    ours, theirs = waiting.tokens.block_hash, other.tokens.block_hash
    blocks = range(min(waiting.num_cacheable_tokens, other.num_target_tokens) // waiting.block_size)
    return waiting.block_size * bisect_left(blocks, True, key=lambda index: ours(index) != theirs(index))
