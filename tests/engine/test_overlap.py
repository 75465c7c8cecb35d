"""Steps that are planned while the one before is in flight."""

import random
from dataclasses import replace
from functools import partial

import pytest

from baton_engine.engine import Engine
from baton_engine.sampling import Rules
from baton_engine.scheduler import Work
from baton_engine.sequence import State
from baton_engine.steps import Steps
from baton_wire.messages import Sampling
from tests import checkpoints
from tests.engine import driving
from tests.engine.test_draft_model import with_draft, written
from tests.prompts import random_prompt


class Late:
    """A runner that computes a step only when its result is asked for, as the slowest card would."""

    balanced_rows = 64

    def __init__(self, runner, raises):
        self._runner, self._raises, self.patched = runner, raises, 0

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def stage(self, data):
        return partial(self._runner.write_blocks, data=data)

    def lay_out(self, chunks):
        return LateLaunch(self, [chunk._replace(tokens=list(chunk.tokens)) for chunk in chunks])


class LateLaunch:
    def __init__(self, runner, chunks):
        self._runner, self._chunks = runner, chunks

    def start(self, earlier, rows, sources):
        self._earlier, self._carried = earlier, list(zip(rows, sources, strict=True))
        self._runner.patched += len(rows)

    def draw(self, draws):
        self._draws = draws
        if self._runner._raises():
            self._compute()  # the model was queued already, and moves each recurrent state on
            raise MemoryError

    def result(self):
        self._compute()
        if self._runner._raises():
            raise RuntimeError
        return self.done

    def _compute(self):
        places = [(chunk.tokens, at) for chunk in self._chunks for at in range(len(chunk.tokens))]
        for row, source in self._carried:
            places[row][0][places[row][1]] = self._earlier.done.picks[source].token
        self.done = self._runner.run(self._chunks, self._draws)


def overlapping(loaded, raises=lambda: False, speculation=True):
    runner, limits = Late(loaded.runner, raises), loaded.scheduler._limits
    engine = Engine(loaded.spec, runner, loaded.fingerprint, limits, True, speculation)
    engine.scheduler.times.record = lambda *_: None  # so that the clock decides no draft
    return engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    return checkpoints.write(tmp_path_factory.mktemp("phi3"), "phi3", **rope)


@pytest.fixture(scope="module", params=["longrope", "gpt-oss", "qwen3.5 with experts"])
def any_cache(request, folder, tmp_path_factory):
    """Full attention alone, with sliding windows, and with recurrent state."""
    return folder if request.param == "longrope" else written(tmp_path_factory.mktemp("model"), request.param)


def random_request(generator):
    length, output = generator.randrange(1, 130), generator.randrange(1, 40)
    sampling = Sampling(seed=generator.getrandbits(8), logprobs=1, stop_tokens=tuple(range(0, 500, 25)))
    if generator.random() < 0.5:
        sampling = replace(sampling, repetition_penalty=1.3, frequency_penalty=2, min_tokens=5)
    elif generator.random() < 0.7:  # an answer of few distinct tokens repeats itself, and so gets drafts
        sampling = replace(sampling, logit_bias=((7, 40.0), (8, 38.0)))
    first = generator.choice([1, length, length])
    return random_prompt(130, generator.randrange(3))[:length], Rules(sampling), range(first, length + output)


def add(engine, name, tokens, rules, reported):
    return engine.add_choice(engine.prompt(tokens, str(name), ""), rules, reported)


@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_no_bit_moves_among_stops_crossings_preemptions_cancellations_and_steps_that_raise(
    any_cache, seed, speculation
):
    generator, plain = random.Random(seed), driving.load(any_cache, speculation=False)
    requests = [random_request(generator) for _ in range(40)]
    expected = driving.finish(plain, {add(plain, at, *each): [] for at, each in enumerate(requests)})

    cache, rate = plain.spec.cache, (0.4, 0.05)[seed // 2]  # of arrivals: only small steps get drafts
    pool = cache.most_blocks(170, 40) * (2, 40)[seed % 2] * cache.block_bytes
    loaded = driving.load(any_cache, kv_cache_memory=pool, max_num_batched_tokens=40)
    engine = overlapping(loaded, lambda: generator.random() < 0.01, speculation)
    picks, cancelled = {}, set()

    def report(outcome):
        assert not outcome.failures
        for output in outcome.outputs:
            picks[output.sequence].append(output.pick)

    steps = Steps(engine, report)
    while len(picks) < len(requests) or engine.scheduler.running or engine.scheduler.waiting:
        if len(picks) < len(requests) and generator.random() < rate:
            picks[add(engine, len(picks), *requests[len(picks)])] = []
        if running := [each for each in picks if each.state is State.RUNNING]:
            chance, victim = generator.random(), generator.choice(running)
            if chance < 0.02:
                cancelled.add(victim)
                engine.remove(victim)
            elif chance < 0.06:
                engine.scheduler.drop_kv(victim)
        engine.admit()
        steps.take(engine.scheduler.plan())

    for (sequence, own), whole in zip(picks.items(), expected, strict=True):
        assert own == (whole[: len(own)] if sequence in cancelled else whole)
    assert engine.scheduler.pool.audit() == {} and engine.runner.patched > 50
    assert (engine.counters["accepted_draft_tokens"] > 0) == speculation


@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_pool_that_holds_a_sequence_serves_it_without_preemption(any_cache, seed):
    prompts, roomy = [random_prompt(150, seed)], driving.load(any_cache)
    rows, cache = (7, 32, 64)[seed], roomy.spec.cache
    pool = cache.most_blocks(200, rows) * cache.block_bytes
    engine = overlapping(driving.load(any_cache, kv_cache_memory=pool, max_num_batched_tokens=rows))
    assert driving.generate(engine, prompts, max_tokens=50) == driving.generate(roomy, prompts, max_tokens=50)
    assert not engine.counters["preemptions"]


def test_what_overlapped_steps_leave_in_the_prefix_cache_serves_the_next_turn(any_cache):
    engine, cold = overlapping(driving.load(any_cache), speculation=False), driving.load(any_cache)
    prompt = random_prompt(10)
    (picks,) = driving.generate(engine, [prompt], max_tokens=30)
    turn = [prompt + [pick.token for pick in picks]]
    assert driving.generate(engine, turn) == driving.generate(cold, turn)
    assert engine.counters["cached_tokens"] == 32


def test_a_row_that_always_raises_fails_its_request_alone(any_cache, monkeypatch):
    """Its state is dropped when it first raises, so it takes several steps to get there again."""

    def run(chunks, draws):
        if any(chunk.position <= 45 < chunk.position + len(chunk.tokens) for chunk in chunks):
            raise IndexError("a bug")
        return usual(chunks, draws)

    prompts = [random_prompt(length, length) for length in (40, 5, 20)]
    loaded = driving.load(any_cache, max_num_batched_tokens=8)
    expected, usual = driving.generate(loaded, prompts), loaded.runner.run
    monkeypatch.setattr(loaded.runner, "run", run)
    failure, *others = driving.generate(overlapping(loaded), prompts)
    assert (failure.code, others) == ("step_failed", expected[1:])


def test_one_stream_overlaps_while_it_has_no_guess_and_computes_nothing_past_its_end(folder):
    engine = overlapping(driving.load(folder))
    (picks,) = driving.generate(engine, [random_prompt(20, 0)], max_tokens=30, temperature=100)
    assert len(picks) == engine.scheduler.steps == 30 and engine.runner.patched == 29
    assert engine.counters["computed_tokens"] == 20 + 29


def test_the_pipeline_drains_for_guesses_that_come_true_and_fills_again_when_they_stop(folder):
    # The bias makes the answer one token over and over, until the penalty has outgrown it.
    settings = {"logit_bias": ((7, 80.0),), "frequency_penalty": 2, "max_tokens": 100}
    engine, prompts = overlapping(driving.load(folder)), [random_prompt(4, 0)]
    expected = driving.generate(driving.load(folder, speculation=False), prompts, **settings)
    assert driving.generate(engine, prompts, **settings) == expected
    assert engine.counters["accepted_draft_tokens"] > 20 and engine.runner.patched > 40


def test_a_draft_model_gets_its_drained_steps(any_cache):
    loaded, prompts = with_draft(any_cache, any_cache), [random_prompt(20)]
    expected = driving.generate(driving.load(any_cache), prompts, max_tokens=40)
    engine = overlapping(loaded)
    engine.draft_model = loaded.draft_model
    assert driving.generate(engine, prompts, max_tokens=40) == expected
    assert engine.counters["accepted_draft_tokens"] > 20


def test_a_new_request_joins_the_next_step_and_waits_for_no_drain(folder):
    engine, rules = overlapping(driving.load(folder)), Rules(Sampling(logit_bias=((7, 80.0),)))
    steps = Steps(engine, lambda _: None)
    add(engine, "stream", [7] * 30, rules, range(30, 60))  # with a guess that is worth a drain
    for _ in range(2):
        engine.admit()
        steps.take(engine.scheduler.plan())
    assert engine.scheduler.plan() == []
    newcomer = add(engine, "newcomer", [3, 4, 5], rules, range(3, 9))
    engine.admit()
    assert Work(newcomer, 0, 3, 1) in engine.scheduler.plan()
