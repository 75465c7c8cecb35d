"""The scheduler and the pool under seeded random traffic, with a ledger in place of a model."""

import random
from collections import Counter
from itertools import count

import pytest

from baton_engine.block_pool import BlockPool
from baton_engine.scheduler import PACED_STEPS, Limits, Scheduler, Work
from baton_engine.scheduling.step_times import StepTimes
from baton_engine.sequence import Prompt, Sequence, State

BLOCK = 4


def scheduler_of(blocks, sequences=8, rows=64, outputs=8, caching=True):
    return Scheduler(BlockPool(blocks, caching), Limits(sequences, rows, outputs), StepTimes(16))


def choices_of(tokens, output=0, n=1, request=None, salt="", **fields):
    prompt = Prompt(tokens, request or str(tokens), salt, "fingerprint", BLOCK)
    lengths = {"cursor": len(tokens), "final": len(tokens) + output} if output else {}
    return [Sequence(prompt, **{"regime": "fixed", **lengths, **fields}) for _ in range(n)]


def sequence_of(tokens, output=0, **fields):
    return choices_of(tokens, output, **fields)[0]


class Traffic:
    """Notes in each slot what its KV was computed from, and checks that on every read."""

    def __init__(self, seed, blocks=(8, 20), most=(6, 12, 4)):
        self.random = random.Random(seed)
        self.limits = Limits(*(self.random.randint(1, limit) for limit in most))
        self.scheduler = Scheduler(
            BlockPool(self.random.randint(*blocks), seed % 4 > 0), self.limits, StepTimes(16)
        )
        self.live = []
        self.preempted = Counter()
        self.computed = 0
        self._slots = {}
        self._names = count()

    def add(self, sequences):
        self.live += sequences
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def arrive(self):
        request = f"r{next(self._names)}"
        for _ in range(self.random.choice([1, 1, 1, 3])):
            tokens = self.random.choices([0, 1], [9, 1], k=self.random.randint(1, 20))  # many shared prefixes
            fields = {"salt": self.random.choice("ab"), "regime": "long", "request": request}
            if output := self.random.choice([0, 1, 5, 12]):
                fields |= {"boundary": 14, "regime": "short" if len(tokens) <= 14 else "long"}
                fields["n"] = self.random.choice([1, 1, 4])
            else:
                fields["background"] = self.random.random() < 0.5
            self.add(choices_of(tokens, output, **fields))

    def leave(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def _contents(self, sequence, positions):
        root = sequence.prompt.root(sequence.regime)
        return {
            (sequence.blocks[at // BLOCK], at % BLOCK): (root, sequence.tokens(0, at + 1)) for at in positions
        }

    def step(self):
        admitted, preempted = self.scheduler.admit()
        assert all(sequence.state is State.RUNNING for sequence in admitted)
        self.preempted.update(preempted)
        held = Counter(block for sequence in self.live for block in sequence.blocks)
        assert self.scheduler.pool.audit().keys() == held.keys()
        plan = self.scheduler.plan()
        assert bool(plan) or not self.live or any(each.computed == each.goal for each in self.live)
        assert len(plan) <= self.limits.sequences
        assert sum(work.end - work.start for work in plan) <= self.limits.rows
        assert sum(work.outputs for work in plan) <= self.limits.outputs
        for sequence, start, end, outputs, _ in plan:
            written = self._contents(sequence, range(start, end))
            assert all(held[block] == 1 for block, _ in written)
            self._slots |= written
            assert self._contents(sequence, range(end)).items() <= self._slots.items()
            self.scheduler.advance(sequence, end)
            self.computed += end - start
            if outputs:
                sequence.append(self.random.randrange(2))
                sequence.cursor += 1
                if sequence.regime == "short" and sequence.cursor > sequence.boundary:
                    self.scheduler.drop_kv(sequence)
                    sequence.enter("long")
        self.scheduler.stepped(plan, 0.01, contended=False)
        for sequence in list(self.live):
            if sequence.cursor == sequence.final if sequence.final else sequence.computed == sequence.goal:
                self.leave(sequence)

    def steps_until(self, condition, most):
        for steps in range(most + 1):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"not within {most} steps")


@pytest.mark.parametrize("seed", range(60))
def test_no_block_is_leaked_shared_for_writing_or_read_stale_and_everything_finishes(seed):
    traffic = Traffic(seed)
    for _ in range(150):
        if traffic.random.random() < 0.15:
            traffic.arrive()
        if traffic.live and traffic.random.random() < 0.1:
            traffic.leave(traffic.random.choice(traffic.live))
        traffic.step()
    traffic.steps_until(lambda: not traffic.live, 60 * len(traffic.live))
    assert traffic.scheduler.pool.audit() == {}


@pytest.mark.parametrize("seed", range(30))
def test_nothing_starves_while_newer_requests_never_stop_coming(seed):
    traffic = Traffic(seed, blocks=(24, 40), most=(8, 24, 8))
    for _ in range(4):
        traffic.arrive()
        traffic.step()
    whole_pool = [2] * (traffic.scheduler.pool.size * BLOCK - 8)
    watched = traffic.add([sequence_of(whole_pool, 8), *choices_of([3] * 10, 6, n=6)])

    def are_done():
        while sum(not sequence.background for sequence in traffic.live if sequence not in watched) < 6:
            traffic.arrive()
        return all(sequence.state is State.ENDED for sequence in watched)

    traffic.steps_until(are_done, 3000)


@pytest.mark.parametrize("seed", range(20))
def test_a_pool_that_is_too_small_does_not_thrash(seed):
    """A sequence that gets in grows by several blocks before it can be preempted, so little is done twice."""
    traffic, rng = Traffic(seed), random.Random(seed)
    traffic.limits = Limits(16, 64, 16)
    traffic.scheduler = scheduler_of(rng.randint(30, 60), 16, 64, 16, caching=False)
    sequences = traffic.add([sequence_of([n] * rng.randint(4, 30), rng.randint(10, 60)) for n in range(30)])
    traffic.steps_until(lambda: not traffic.live, 2000)
    assert max(traffic.preempted.values(), default=0) <= 3
    assert traffic.computed < 1.5 * sum(sequence.final - 1 for sequence in sequences)


@pytest.mark.parametrize(
    "heavy",
    [
        lambda: choices_of([1] * 600, 1),
        lambda: choices_of([1] * 60, 40, n=32, request="r") + choices_of([2] * 60, 40, n=32, request="r"),
        lambda: [sequence_of([n] * 30, 40, request="r") for n in range(64)],
    ],
    ids=["a long prompt", "many choices", "many prompts"],
)
@pytest.mark.parametrize("after", [0, 3, 12])
def test_a_small_request_gets_its_first_token_at_once_behind(heavy, after):
    traffic = Traffic(1)
    traffic.limits, traffic.scheduler = Limits(16, 32, 16), scheduler_of(200, 16, 32, 16)
    traffic.add(heavy())
    for _ in range(after):
        traffic.step()
    (small,) = traffic.add(choices_of([99] * 12, 3))
    traffic.steps_until(lambda: small.output, 1)


def started(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler.admit()


def test_a_prompt_that_is_being_scored_leaves_outputs_for_others():
    scheduler = scheduler_of(200)
    scored, small = sequence_of([1] * 400, cursor=1, final=400), sequence_of([2] * 12, 1)
    started(scheduler, scored, small)
    assert Work(small, 0, 12, 1) in scheduler.plan()


def test_a_request_with_many_streams_gets_the_same_share_as_one_with_few():
    scheduler = scheduler_of(200)
    many, few = choices_of([1], 9, n=20), choices_of([2], 9, n=4)
    started(scheduler, *many)
    started(scheduler, *few)
    assert Counter(work.sequence in few for work in scheduler.plan()) == {True: 4, False: 4}


def test_a_growing_sequence_preempts_the_youngest():
    scheduler = scheduler_of(15)
    oldest, middle, youngest = (sequence_of([n] * BLOCK, output=99) for n in range(3))
    started(scheduler, oldest, middle, youngest)
    for _ in range(13 * BLOCK):
        oldest.append(9)
    assert scheduler.admit().preempted == [youngest]


def test_a_running_stream_goes_before_an_older_prompt():
    scheduler = scheduler_of(20, rows=10)
    prompt, stream = sequence_of([1] * 40, output=1), sequence_of([2], output=5)
    started(scheduler, prompt, stream)
    assert scheduler.plan() == [Work(stream, 0, 1, 1), Work(prompt, 0, 9, 0)]


def test_an_equal_prompt_waits_for_the_blocks_of_the_first():
    scheduler = scheduler_of(20)
    first, second = (sequence_of([1] * 9, output=3, request=name) for name in "ab")
    assert started(scheduler, first, second).admitted == [first]
    scheduler.advance(first, 9)
    assert scheduler.admit().admitted == [second]
    assert (second.blocks[:2], second.computed) == (first.blocks[:2], 8)


def test_choices_hold_their_prompt_once_even_without_the_prefix_cache():
    scheduler = scheduler_of(40, caching=False)
    first, *others = choices_of([1] * 81, output=2, n=8)
    started(scheduler, first, *others)
    scheduler.advance(first, 81)
    assert scheduler.admit().admitted == others
    assert scheduler.pool.in_use == 20 + 8


def test_streams_pause_only_for_a_prefill_on_their_own_host_that_slows_them():
    scheduler = scheduler_of(40)
    stream, receiver = sequence_of([1], output=99), sequence_of([2] * 40, output=1)
    started(scheduler, stream, receiver)
    scheduler.begin_receiving(receiver, 16)
    scheduler.advance(stream, 1)
    stream.append(5)
    plan = [Work(stream, 1, 2, 1)]
    scheduler.stepped(plan, 0.01, contended=False)
    scheduler.stepped(plan, 0.02, contended=True)
    assert scheduler.pause(contended=True) == 0
    scheduler.make_way_for(receiver)
    assert scheduler.pause(contended=False) == 0 < scheduler.pause(contended=True)
    for _ in range(PACED_STEPS - 1):
        scheduler.stepped(plan, 0.01, contended=True)  # as fast as with the cores to itself
    assert 0 < scheduler.pause(contended=True) < 1e-6
    scheduler.stepped(plan, 0.02, contended=True)
    assert scheduler.pause(contended=True) == 0


@pytest.mark.parametrize("truth", [6, 16, 40])
def test_the_cost_of_a_row_is_learnt_from_noisy_steps(truth):
    times, rng = StepTimes(16), random.Random(truth)
    for _ in range(400):
        rows = rng.randint(1, 12)
        times.record(rows, 0.001 * (truth + rows) * rng.uniform(0.95, 1.05), contended=False)
    assert times.balanced_rows == pytest.approx(truth, rel=0.3)


def test_eviction_takes_the_tail_of_the_least_recently_used():
    pool = BlockPool(4)
    for name in (b"old", b"new"):
        blocks = pool.take([], 2)
        for index, block in enumerate(blocks):
            pool.publish([block], name + bytes([index]))
        pool.release(blocks)
    pool.take([], 1)
    assert [len(pool.find([name + b"\0", name + b"\1"])) for name in (b"old", b"new")] == [1, 2]


def test_an_entry_of_several_blocks_is_found_and_evicted_whole():
    pool = BlockPool(6)
    old, new = pool.take([], 3), pool.take([], 3)
    for entry, name in (old, b"old"), (new, b"new"):
        pool.publish(entry, name)
        pool.release(entry)
    assert set(pool.take([], 1)) < set(old) and (pool.find([b"old"]), pool.find([b"new"])) == ([], new)
    assert set(pool.take([], 2)) < set(old) and pool.find([b"new"]) == new
    assert pool.audit().keys() == set(old)
