"""Scheduling and block tables under seeded random traffic, with a ledger in place of a model."""

import random
from collections import Counter
from itertools import count

import pytest

from baton_engine.batch import Status
from baton_engine.hooks import StepHooks
from baton_engine.kv.block_pool import BlockPool
from baton_engine.sampling import SamplingRules
from baton_engine.scheduler.cost_model import CostModel
from baton_engine.scheduler.scheduler import MAX_PACED_STEPS
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.tokens import Prompt
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Sampling
from baton_wire.scheduling import SchedulingClass
from tests.engine.driving import fixed_costs
from tests.engine.ledger import BLOCK, CACHES, engine_of, expected_output

RULES = SamplingRules(Sampling(temperature=0))


def add(engine, tokens, output, n=1, request=None, salt="", first=None, tenant="", priority=0):
    prompt = Prompt(tokens, request or str(tokens), CacheKey(salt), 0, SchedulingClass(tenant, priority))
    reported = range(first or len(tokens), len(tokens) + output)
    return [engine.add_choice(prompt, RULES, reported, choice) for choice in range(n)]


class Traffic(StepHooks):
    """Steps an engine, and checks each finished sequence's tokens."""

    def __init__(self, engine, seed=0):
        self.engine, self.random = engine, random.Random(seed)
        self.live, self.admitted, self.preempted = [], [], Counter()
        self._names = count()

    @classmethod
    def of_seed(cls, seed, blocks=(8, 20), most=(6, 12, 4), cache="full", **options):
        draw = random.Random(seed)
        limits = [draw.randint(1, limit) for limit in most]
        size = draw.randint(*blocks) + {"full": 0, "window": 12, "state": 4}[cache]
        with fixed_costs():
            return cls(engine_of(size, limits, cache, 14, prefix_caching=seed % 4 > 0, **options), seed)

    def on_admitted(self, sequence):
        self.admitted.append(sequence)

    def on_preempted(self, sequence):
        self.preempted[sequence] += 1

    def add(self, *arguments, **named):
        self.live += (added := add(self.engine, *arguments, **named))
        return added

    def arrive(self):
        request = f"r{next(self._names)}"
        turn = {"tenant": self.random.choice("aabc"), "priority": self.random.choice([0, 0, -1, 5])}
        for _ in range(self.random.choice([1, 1, 1, 3])):
            tokens = self.random.choices([0, 1], [9, 1], k=self.random.randint(1, 20))  # many shared prefixes
            salt, n = self.random.choice("ab"), self.random.choice([1, 1, 4])
            if output := self.random.choice([0, 1, 5, 12]):
                self.add(
                    tokens, output, n, request, salt, first=self.random.choice([None, None, None, 1]), **turn
                )
            else:
                prompt = Prompt(tokens, request, CacheKey(salt))
                self.live.append(self.engine.add_prefill(prompt, "long", self.random.random() < 0.5))

    def leave(self, sequence):
        self.live.remove(sequence)
        self.engine.remove(sequence)

    def step(self):
        output = self.engine.step(self)
        assert not output.failures
        for sequence in [token.sequence for token in output.tokens if token.finish_reason]:
            self.live.remove(sequence)
            assert sequence.output == expected_output(
                sequence.prompt.tokens, sequence.max_length, self.engine.spec.rope
            )
        for sequence in list(self.live):
            if sequence.max_length is None and sequence.num_computed_tokens == sequence.num_tokens:
                self.leave(sequence)
        return output

    def steps_until(self, condition, most):
        for steps in range(most + 1):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"not within {most} steps")

    def next_chunks(self):
        """Take a step, and return the first token, the position, the length and the outputs of its chunks."""
        self.step()
        return [
            (each.tokens[0], each.position, len(each.tokens), each.outputs)
            for each in self.engine.runner.steps[-1]
        ]


@pytest.fixture(autouse=True)
def no_step_raises(caplog):
    """The engine would compute such a step again, and so hide the ledger's complaint."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call")]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("late", [False, True], ids=["one at a time", "overlapped"])
@pytest.mark.parametrize("seed", range(24))
def test_no_block_is_leaked_shared_for_writing_or_read_stale_and_everything_finishes(seed, late, cache):
    traffic = Traffic.of_seed(seed, cache=cache, late=late, proposer=NgramProposer() if seed % 3 else None)
    for _ in range(150):
        if traffic.random.random() < 0.15:
            traffic.arrive()
        if traffic.live and traffic.random.random() < 0.1:
            traffic.leave(traffic.random.choice(traffic.live))
        traffic.step()
    traffic.steps_until(lambda: not traffic.live, 150 * len(traffic.live))
    assert traffic.engine.stats().num_blocks_in_use == 0


@pytest.mark.parametrize("cache", CACHES)
def test_a_kept_draft_is_never_computed_again(cache):
    with fixed_costs():
        traffic = Traffic(engine_of(200, (8, 64, 64), cache, proposer=NgramProposer()))
    traffic.add([0] * 9, 100)
    traffic.steps_until(lambda: not traffic.live, 100)
    counters, rows = (
        traffic.engine.counters,
        sum(len(chunk.tokens) for (chunk,) in traffic.engine.runner.steps),
    )
    assert counters["accepted_draft_tokens"] > 30
    assert rows == 9 + 99 + counters["drafted_tokens"] - counters["accepted_draft_tokens"]


@pytest.mark.parametrize("seed", range(30))
def test_nothing_starves_while_newer_requests_never_stop_coming(seed):
    traffic = Traffic.of_seed(seed, blocks=(24, 40), most=(8, 24, 8))
    for _ in range(4):
        traffic.arrive()
        traffic.step()
    whole_pool = [2] * (traffic.engine.spec.blocks * BLOCK - 8)
    watched = traffic.add(whole_pool, 8) + traffic.add([3] * 10, 6, n=6)

    def are_done():
        while sum(not sequence.is_background for sequence in traffic.live if sequence not in watched) < 6:
            traffic.arrive()
        return all(sequence.status == Status.ENDED for sequence in watched)

    traffic.steps_until(are_done, 3000)


@pytest.mark.parametrize("seed", range(20))
def test_a_pool_that_is_too_small_does_not_thrash(seed):
    """A sequence that gets in grows by several blocks before it can be preempted, so little is done twice."""
    draw = random.Random(seed)
    traffic = Traffic(engine_of(draw.randint(30, 60), (16, 64, 16), prefix_caching=False))
    sequences = [traffic.add([n] * draw.randint(4, 30), draw.randint(10, 60))[0] for n in range(30)]
    traffic.steps_until(lambda: not traffic.live, 2000)
    assert max(traffic.preempted.values(), default=0) <= 3
    assert traffic.engine.counters["computed_tokens"] < 1.5 * sum(each.max_length - 1 for each in sequences)


@pytest.mark.parametrize(
    "heavy",
    [
        [([1] * 600, 1)],
        [([1] * 60, 40, 32, "r"), ([2] * 60, 40, 32, "r")],
        [([n] * 30, 40, 1, "r") for n in range(64)],
    ],
    ids=["a long prompt", "many choices", "many prompts"],
)
@pytest.mark.parametrize("after", [0, 3, 12])
def test_a_small_request_gets_its_first_token_at_once_behind(heavy, after):
    traffic = Traffic(engine_of(200, (16, 32, 16)))
    for prompt in heavy:
        traffic.add(*prompt)
    for _ in range(after):
        traffic.step()
    (small,) = traffic.add([99] * 12, 3)
    traffic.steps_until(lambda: small.output, 1)


def test_a_prompt_that_is_being_scored_leaves_outputs_for_others():
    traffic = Traffic(engine_of(200))
    traffic.add([1] * 400, 0, first=1)
    traffic.add([2] * 12, 1)
    assert (2, 0, 12, 1) in traffic.next_chunks()


def test_a_request_with_many_streams_gets_the_same_share_as_one_with_few():
    traffic = Traffic(engine_of(200))
    traffic.add([1], 9, n=20)
    traffic.step()
    few = traffic.add([2], 9, n=4)
    assert Counter(token.sequence in few for token in traffic.step().tokens) == {True: 4, False: 4}


def test_a_growing_sequence_preempts_the_youngest():
    traffic = Traffic(engine_of(15))
    *_, (youngest,) = (traffic.add([n] * BLOCK, 50) for n in range(3))
    traffic.steps_until(lambda: traffic.preempted, 20)
    assert traffic.preempted == {youngest: 1}


def test_a_running_stream_goes_before_an_older_prompt():
    traffic = Traffic(engine_of(20, (8, 10, 8)))
    traffic.add([1] * 40, 1)
    traffic.add([2], 5)
    assert traffic.next_chunks() == [(2, 0, 1, 1), (1, 0, 9, 0)]


def test_an_equal_prompt_waits_for_the_blocks_of_the_first():
    traffic = Traffic(engine_of(20))
    first, second = (traffic.add([1] * 9, 3, request=name)[0] for name in "ab")
    traffic.step()
    assert traffic.admitted == [first]
    assert (1, 8, 1, 1) in traffic.next_chunks() and traffic.admitted == [first, second]


def test_choices_hold_their_prompt_once_even_without_the_prefix_cache():
    traffic = Traffic(engine_of(40, (8, 128, 8), prefix_caching=False))
    choices = traffic.add([1] * 81, 3, n=8)
    traffic.steps_until(lambda: traffic.admitted == choices, 2)
    assert traffic.engine.stats().num_blocks_in_use == 20 + 8


def test_streams_pause_only_for_a_prefill_on_their_own_cores_and_for_a_while(monkeypatch):
    class Receiving(Traffic):
        def on_admitted(self, sequence):
            assert len(sequence.prompt.tokens) == 1 or sequence.begin_receiving(16)

    traffic = Receiving(engine := engine_of(200))
    traffic.add([1], 200)
    (receiver,) = traffic.add([2] * 40, 1)
    monkeypatch.setattr(CostModel, "lost_seconds", 100, raising=False)
    monkeypatch.setattr(CostModel, "record", lambda costs, *_: vars(costs).pop("lost_seconds", None))

    def pauses(is_contended):
        engine.runner.is_contended = lambda: is_contended
        return traffic.step().idle_seconds > 0

    assert not pauses(True)
    engine.yield_to_prefill_of(receiver)
    assert [(pauses(True), pauses(False)) for _ in range(MAX_PACED_STEPS)] == [
        (True, False)
    ] * MAX_PACED_STEPS
    assert not pauses(True)


@pytest.mark.parametrize("truth", [6, 16, 40])
def test_the_cost_of_a_row_is_learnt_from_noisy_steps(truth):
    costs, draw = CostModel(16), random.Random(truth)
    for _ in range(400):
        rows = draw.randint(1, 12)
        costs.record(rows, 0.001 * (truth + rows) * draw.uniform(0.95, 1.05), is_contended=False)
    assert costs.balanced_rows == pytest.approx(truth, rel=0.3)


def test_the_time_lost_to_other_workers_falls_to_nothing_once_they_cost_none():
    costs = CostModel(16)
    costs.record(1, 0.01, is_contended=False)
    costs.record(1, 0.02, is_contended=True)
    assert costs.lost_seconds > 1e-3
    for _ in range(MAX_PACED_STEPS):
        costs.record(1, 0.01, is_contended=True)
    assert costs.lost_seconds < 1e-7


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
    first = pool.take([], 1)
    assert set(first) < set(old) and (pool.find([b"old"]), pool.find([b"new"])) == ([], new)
    assert {*first, *pool.take([], 2)} == set(old) and (pool.find([b"new"]), pool.num_in_use) == (new, 3)
