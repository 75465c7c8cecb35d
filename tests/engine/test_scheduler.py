"""The scheduler and the pool under seeded random traffic, with a ledger in place of a model."""

import random
from collections import Counter

import pytest

from baton_engine.block_pool import BlockPool
from baton_engine.scheduler import Limits, Scheduler, Work
from baton_engine.sequence import Sequence

BLOCK = 4


def sequence_of(tokens, output=0, **fields):
    lengths = {"cursor": len(tokens), "final": len(tokens) + output} if output else {}
    return Sequence(tokens, BLOCK, "fingerprint", **{"salt": "", "regime": "fixed", **lengths, **fields})


class Traffic:
    """Notes in each slot what its KV was computed from, and checks that on every read."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.limits = Limits(*(self.random.randint(1, most) for most in (6, 12, 4)))
        self.scheduler = Scheduler(BlockPool(self.random.randint(8, 20), seed % 4 > 0), self.limits)
        self.live = []
        self.slots = {}

    def arrive(self):
        tokens = self.random.choices([0, 1], [9, 1], k=self.random.randint(1, 20))  # many shared prefixes
        fields = {"salt": self.random.choice("ab"), "regime": "long"}
        if output := self.random.choice([0, 1, 5, 12]):
            fields |= {"boundary": 14, "regime": "short" if len(tokens) <= 14 else "long"}
        else:
            fields["background"] = self.random.random() < 0.5
        self.live.append(sequence_of(tokens, output, **fields))
        self.scheduler.add(self.live[-1])

    def leave(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def contents(self, sequence, positions):
        return {
            (sequence.blocks[at // BLOCK], at % BLOCK): (
                sequence.salt,
                sequence.regime,
                sequence.tokens[: at + 1],
            )
            for at in positions
        }

    def step(self):
        self.scheduler.admit()
        holders = self.scheduler.pool.audit()
        assert holders == Counter(block for sequence in self.live for block in sequence.blocks)
        plan = self.scheduler.plan()
        assert bool(plan) or not self.live or any(each.computed == each.goal for each in self.live)
        assert sum(work.end - work.start for work in plan) <= self.limits.rows
        assert sum(work.outputs for work in plan) <= self.limits.outputs
        for sequence, start, end, outputs, _ in plan:
            written = self.contents(sequence, range(start, end))
            assert all(holders[block] == 1 for block, _ in written)
            self.slots |= written
            assert all(
                self.slots[slot] == value for slot, value in self.contents(sequence, range(end)).items()
            )
            self.scheduler.advance(sequence, end)
            if outputs:
                sequence.tokens.append(self.random.randrange(2))
                sequence.cursor += 1
                if sequence.regime == "short" and sequence.cursor > sequence.boundary:
                    self.scheduler.drop_kv(sequence)
                    sequence.enter("long")
        for sequence in list(self.live):
            if sequence.cursor == sequence.final if sequence.final else sequence.computed == sequence.goal:
                self.leave(sequence)


@pytest.mark.parametrize("seed", range(60))
def test_no_block_is_leaked_shared_for_writing_or_read_stale_and_everything_finishes(seed):
    traffic = Traffic(seed)
    for _ in range(200):
        if traffic.random.random() < 0.3:
            traffic.arrive()
        if traffic.live and traffic.random.random() < 0.1:
            traffic.leave(traffic.random.choice(traffic.live))
        traffic.step()
    for _ in range(60 * len(traffic.live)):
        traffic.step()
    assert traffic.live == []
    assert traffic.scheduler.pool.audit() == {}


def started(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler.admit()


def test_a_growing_sequence_preempts_the_youngest():
    scheduler = Scheduler(BlockPool(3), Limits(8, 64, 8))
    oldest, middle, youngest = (sequence_of([n] * BLOCK, output=4) for n in range(3))
    started(scheduler, oldest, middle, youngest)
    oldest.tokens.append(9)
    assert scheduler.admit().preempted == [youngest]


def test_a_running_stream_goes_before_an_older_prompt():
    scheduler = Scheduler(BlockPool(20), Limits(8, 10, 8))
    prompt, stream = sequence_of([1] * 40, output=1), sequence_of([2], output=5)
    started(scheduler, prompt, stream)
    assert scheduler.plan() == [Work(stream, 0, 1, 1), Work(prompt, 0, 9, 0)]


def test_an_equal_prompt_waits_for_the_blocks_of_the_first():
    scheduler = Scheduler(BlockPool(20), Limits(8, 64, 8))
    first, second = (sequence_of([1] * 9, output=3) for _ in range(2))
    assert started(scheduler, first, second).admitted == [first]
    scheduler.advance(first, 9)
    assert scheduler.admit().admitted == [second]
    assert (second.blocks[:2], second.computed) == (first.blocks[:2], 8)


def test_eviction_takes_the_tail_of_the_least_recently_used():
    pool = BlockPool(4)
    for name in (b"old", b"new"):
        blocks = pool.take([], 2)
        for index, block in enumerate(blocks):
            pool.publish(block, name + bytes([index]))
        pool.release(blocks)
    pool.take([], 1)
    assert [len(pool.find([name + b"\0", name + b"\1"])) for name in (b"old", b"new")] == [1, 2]
