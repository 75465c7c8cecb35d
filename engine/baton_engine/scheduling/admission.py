"""Decides which sequences hold blocks.

Requests take turns, those with the fewest sequences in memory first. So one with a thousand choices has no
more right to the worker than one with a single choice.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from baton_engine.block_pool import BlockPool
from baton_engine.scheduling.block_tables import BlockTables, common_blocks
from baton_engine.scheduling.census import HEADROOM_BLOCKS, Census, blocks_soon
from baton_engine.scheduling.line import Line, Request
from baton_engine.sequence import Sequence

_SMALL_SHARE = 8  # up to this fraction of the pool, a sequence need not wait for a large one
_MOST_LOOKUPS = 32_768  # blocks between two steps, so that long cached prompts hold up no heartbeat
_MOST_PATIENCE = 4  # a prompt waits for one with the same prefix, unless that has so many times more to do


class Admissions(NamedTuple):
    admitted: list[Sequence]
    preempted: list[Sequence]


class Admission:
    def __init__(self, line: Line, pool: BlockPool, tables: BlockTables, seats: int) -> None:
        self._line = line
        self._pool = pool
        self._tables = tables
        self._seats = seats
        self._small = pool.size // _SMALL_SHARE
        self._awaited: dict[Sequence, tuple[Sequence, int]] = {}  # who computes its prefix, and up to where

    def drop_kv(self, sequence: Sequence) -> None:
        self._awaited.pop(sequence, None)
        if sequence.holds_blocks:
            self._tables.close(sequence)
            self._line.unseat(sequence)

    def run(self) -> Admissions:
        changes = Admissions([], [])
        for sequence in [one for one in self._line.resident if one.may_lack_blocks]:
            self._grow(sequence, changes)
        if self._line.waiting:
            self._let_in(changes)
        return changes

    def _grow(self, sequence: Sequence, changes: Admissions) -> None:
        if sequence.tail and sequence.in_flight and sequence.blocks_lacking > self._pool.available:
            return  # it sits a step out, since its windows let go of blocks when the one in flight ends
        while sequence.holds_blocks and sequence.blocks_lacking > self._pool.available:
            largest = max(
                self._line.resident.values(), key=lambda one: (one.background, len(one.resident), one.arrival)
            )
            self._preempt(largest, changes)
        if sequence.blocks_lacking and sequence.holds_blocks:
            self._tables.grow(sequence)

    def _preempt(self, request: Request, changes: Admissions) -> None:
        youngest = max(request.resident, key=lambda sequence: sequence.arrival)
        self.drop_kv(youngest)
        if youngest in changes.admitted:
            changes.admitted.remove(youngest)
        else:
            changes.preempted.append(youngest)

    def _let_in(self, changes: Admissions) -> None:
        if sum(not request.background for request in set(self._line.resident.values())) >= self._seats:
            return
        census = Census(self._line)
        turns = [(_rank(request), request) for request in self._line if request.waiting]
        heapq.heapify(turns)
        candidates: dict[Request, Iterator[Sequence]] = {}
        allowance = None  # blocks left for those who pass a request that does not fit
        lookups = 0
        while turns and lookups < _MOST_LOOKUPS and census.has_seat(request := turns[0][1], self._seats):
            if allowance is not None and (request.resident or request.background or allowance <= 0):
                return
            if request not in candidates:
                candidates[request] = self._candidates(request, census)
            sequence = next(candidates[request], None)
            if sequence is None or (allowance is not None and sequence.blocks_after(0) > allowance):
                heapq.heappop(turns)
                continue
            lender = None if sequence.tail else census.lender(sequence)  # a tail is shared through the cache
            found = self._tables.cached(sequence, common_blocks(sequence.prompt) if lender else 0)
            lookups += len(found)
            if lender is None and self._begins_to_wait(sequence, len(found), census):
                continue
            if self._fits(sequence, lender, found, census):
                self._tables.open(sequence, lender, found)
                self._line.seat(sequence)
                census.add(sequence, request)
                changes.admitted.append(sequence)
                heapq.heapreplace(turns, (_rank(request), request))
                allowance = None if allowance is None else allowance - sequence.blocks_after(0)
            elif rival := self._rival(request, sequence):
                self._preempt(rival, changes)
                census = Census(self._line)
                candidates.clear()
            elif allowance is None:
                allowance = self._allowance(request, sequence)
                heapq.heappop(turns)
            else:
                return

    def _candidates(self, request: Request, census: Census) -> Iterator[Sequence]:
        """A prompt's choices in order, as far as they do not wait for KV that another sequence computes."""
        for choices in list(request.waiting.values()):
            while choices and not census.is_preceded(choices[0]) and not self._still_waits(choices[0]):
                yield choices[0]

    def _still_waits(self, sequence: Sequence) -> bool:
        if sequence in self._awaited:
            other, end = self._awaited[sequence]
            if other.holds_blocks and other.computed < end:
                return True
            del self._awaited[sequence]
        return False

    def _begins_to_wait(self, sequence: Sequence, found: int, census: Census) -> bool:
        """Whether another sequence is about to publish its next block, so that a prefix is computed once."""
        size = sequence.block_size
        if not self._pool.caching or found == sequence.silent // size:
            return False
        patience, wanted = _MOST_PATIENCE * (sequence.goal - found * size), sequence.block_hash(found)
        for other in census.computing:
            if (
                other.computed < (found + 1) * size <= other.goal <= other.computed + patience
                and other.block_hash(found) == wanted
            ):
                self._awaited[sequence] = other, (fork := _common_prefix(sequence, other))
                if other.tail:
                    other.tail.marks.add(fork)
                return True
        return False

    def _fits(self, sequence: Sequence, lender: Sequence | None, found: list[int], census: Census) -> bool:
        if sequence.tail:
            found = found + sequence.tail.cached(len(found) * sequence.block_size)
        known = len(found) + (common_blocks(sequence.prompt) if lender else 0)
        needed = blocks_soon(sequence) - known + census.headroom
        return not self._line.resident or self._pool.can_take(found, needed)

    def _rival(self, request: Request, sequence: Sequence) -> Request | None:
        """Who makes way for a newcomer: background work, or for a small one a request with many sequences."""
        rivals = dict.fromkeys(self._line.resident.values())
        background = next((rival for rival in rivals if rival.background), None)
        if background and not request.background:
            return background
        if request.resident or request.background or sequence.blocks_after(0) > self._small:
            return None
        held = {rival: sum(map(self._tables.owned, rival.resident)) for rival in rivals}
        large = (rival for rival in rivals if len(rival.resident) > 1 and held[rival] > self._small)
        return max(large, key=held.__getitem__, default=None)

    def _allowance(self, request: Request, sequence: Sequence) -> int:
        """So little that the sequence still fits once the requests that are older than its own have ended."""
        passed = sum(
            self._tables.owned(other)
            for other, owner in self._line.resident.items()
            if owner.arrival > request.arrival
        )
        # Those who passed need their headroom too.
        return min(self._small, (self._pool.size - blocks_soon(sequence)) // (1 + HEADROOM_BLOCKS)) - passed


def _rank(request: Request) -> tuple[bool, int, int]:
    return request.background, len(request.resident), request.arrival


def _common_prefix(waiter: Sequence, other: Sequence) -> int:
    """In tokens, of whole blocks."""
    blocks = range(min(waiter.silent, other.goal) // waiter.block_size)
    same = bisect_left(blocks, True, key=lambda index: waiter.block_hash(index) != other.block_hash(index))
    return same * waiter.block_size
