"""What choices share, and steps that raise."""

from unittest import mock

import pytest

from baton_engine.sampling import SamplingRules
from baton_engine.tokens import Prompt
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Sampling
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving

PROMPTS = [random_prompt(length, length) for length in (3, 20, 40, 70, 90)]
SAMPLED = {"temperature": 1.0, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def expected(folder):
    return driving.generate(driving.load(folder), PROMPTS, **SAMPLED)


@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_their_prompt_once_and_draw_what_each_would_alone(folder, caching):
    tokens, rules = random_prompt(200), SamplingRules(Sampling(**SAMPLED, logprobs=1, logit_bias=((7, 2.0),)))

    def answers(engine, numbers):
        prompt = Prompt(tokens, "r", CacheKey())
        return driving.finish(
            engine, {engine.add_choice(prompt, rules, range(200, 208), n): [] for n in numbers}
        )

    cold = driving.load(folder, enable_prefix_caching=False)
    engine = driving.load(folder, enable_prefix_caching=caching)
    assert answers(engine, range(6)) == [answers(cold, [number])[0] for number in range(6)]
    assert engine.counters["computed_tokens"] == 192 + 6 * (8 + 7)


def test_a_chunk_that_raises_in_the_runner_fails_alone(folder, expected, monkeypatch):
    engine = driving.load(folder)
    run = engine.runner.run

    def touchy(chunks, draws):
        result = run(chunks, draws)
        if any(chunk.position <= 75 < chunk.position + len(chunk.tokens) < 90 for chunk in chunks):
            raise IndexError("a bug")
        return result

    monkeypatch.setattr(engine.runner, "run", touchy)
    results = driving.generate(engine, PROMPTS, **SAMPLED)
    failure = results.pop(3)
    assert (failure.code, results) == ("step_failed", expected[:3] + expected[4:])
    assert "IndexError" in failure.reason


def test_a_request_is_not_blamed_for_one_that_was_cancelled_while_their_step_raised(folder, monkeypatch):
    engine = driving.load(folder)
    run = engine.runner.run
    faulty, _, neighbour = sequences = [
        driving.add(engine, [token], range(1, 4), str(token)) for token in (7, 8, 9)
    ]

    def raises_for_seven(chunks, rows):
        if [7] not in [chunk.tokens for chunk in chunks]:
            return run(chunks, rows)
        if len(chunks) == 2:
            engine.remove(faulty)
        raise IndexError("a bug")

    monkeypatch.setattr(engine.runner, "run", raises_for_seven)
    results = {sequence: [] for sequence in sequences}
    driving.finish(engine, results)
    assert results[faulty] == [] and [results[neighbour]] == driving.generate(engine, [[9]], max_tokens=3)


@pytest.mark.parametrize("method", ["copy", "allowed", "consume"])
def test_a_grammar_that_raises_fails_alone(folder, expected, method):
    engine, grammar = driving.load(folder), mock.Mock(error="", exhausted=False)
    grammar.copy.return_value, grammar.allowed.return_value = grammar, b""
    getattr(grammar, method).side_effect = ValueError("a bug")
    faulty = engine.add_choice(
        Prompt([5], "faulty", CacheKey()), SamplingRules(Sampling(), grammar), range(1, 9)
    )
    others = [
        driving.add(engine, each, range(len(each), len(each) + 12), str(each), **SAMPLED) for each in PROMPTS
    ]
    failure, *results = driving.finish(engine, {sequence: [] for sequence in (faulty, *others)})
    assert (failure.code, results) == ("step_failed", expected)


def test_a_device_that_fails_every_step_is_not_blamed_on_requests(folder, monkeypatch):
    engine = driving.load(folder)

    def broken(chunks, draws):
        raise RuntimeError("the device is lost")

    monkeypatch.setattr(engine.runner, "run", broken)
    with pytest.raises(RuntimeError, match="the device is lost"):
        driving.generate(engine, PROMPTS)
