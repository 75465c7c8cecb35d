"""Steps that are planned while the one before is in flight."""

import random
from dataclasses import replace
from functools import partial

import pytest

from baton_engine.engine import Engine
from baton_engine.sampling import Rules
from baton_engine.sequence import State
from baton_engine.steps import Steps
from baton_wire.messages import Sampling
from tests import checkpoints
from tests.engine import driving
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
            raise MemoryError

    def result(self):
        if self._runner._raises():
            raise RuntimeError
        places = [(chunk.tokens, at) for chunk in self._chunks for at in range(len(chunk.tokens))]
        for row, source in self._carried:
            places[row][0][places[row][1]] = self._earlier.done.picks[source].token
        self.done = self._runner.run(self._chunks, self._draws)
        return self.done


def overlapping(loaded, raises=lambda: False, speculation=True):
    runner, limits = Late(loaded.runner, raises), loaded.scheduler._limits
    return Engine(loaded.spec, runner, loaded.fingerprint, limits, True, speculation)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rope = checkpoints.longrope(8, checkpoints.BOUNDARY)
    return checkpoints.write(tmp_path_factory.mktemp("phi3"), "phi3", **rope)


def request(generator):
    length, output = generator.randrange(1, 130), generator.randrange(1, 40)
    sampling = Sampling(seed=generator.getrandbits(8), logprobs=1, stop_tokens=tuple(range(0, 500, 25)))
    if generator.random() < 0.5:
        sampling = replace(sampling, repetition_penalty=1.3, frequency_penalty=2, min_tokens=5)
    first = generator.choice([1, length, length])
    return random_prompt(130, generator.randrange(3))[:length], Rules(sampling), range(first, length + output)


def add(engine, name, tokens, rules, reported):
    return engine.add_choice(engine.prompt(tokens, str(name), ""), rules, reported)


@pytest.mark.parametrize("seed", range(8))
def test_no_bit_moves_among_stops_crossings_preemptions_cancellations_and_steps_that_raise(folder, seed):
    generator, plain = random.Random(seed), driving.load(folder)
    requests = [request(generator) for _ in range(40)]
    expected = driving.finish(plain, {add(plain, at, *each): [] for at, each in enumerate(requests)})

    pool = (48, 400)[seed % 2] * plain.spec.cache.block_bytes
    loaded = driving.load(folder, kv_cache_memory=pool, max_num_batched_tokens=40)
    engine, picks, cancelled = overlapping(loaded, lambda: generator.random() < 0.03), {}, set()

    def report(outcome):
        assert not outcome.failures
        for output in outcome.outputs:
            picks[output.sequence].append(output.pick)

    steps = Steps(engine, report)
    while len(picks) < len(requests) or engine.scheduler.running or engine.scheduler.waiting:
        if len(picks) < len(requests) and generator.random() < 0.4:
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
