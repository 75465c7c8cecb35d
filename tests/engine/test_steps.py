"""What choices share, and steps that raise."""

import pytest

from baton_engine.sampling import Rules, Sampler
from baton_wire.messages import Sampling
from tests import checkpoints
from tests.engine import driving
from tests.prompts import random_prompt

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
    tokens, rules = random_prompt(200), Rules(Sampling(**SAMPLED, logprobs=1, logit_bias=((7, 2.0),)))

    def answers(engine, numbers):
        prompt = engine.prompt(tokens, "r", "")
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


@pytest.mark.parametrize("method", ["draws", "stops_after"])
def test_a_sampler_that_raises_fails_alone(folder, expected, monkeypatch, method):
    usual = getattr(Sampler, method)

    def touchy(sampler, *arguments):
        if len(sampler._prompt.tokens) == 20:
            raise ValueError("a bug")
        return usual(sampler, *arguments)

    monkeypatch.setattr(Sampler, method, touchy)
    results = driving.generate(driving.load(folder), PROMPTS, **SAMPLED)
    assert (results.pop(1).code, results) == ("step_failed", expected[:1] + expected[2:])


def test_a_device_that_fails_every_step_is_not_blamed_on_requests(folder, monkeypatch):
    engine = driving.load(folder)

    def broken(chunks, draws):
        raise RuntimeError("the device is lost")

    monkeypatch.setattr(engine.runner, "run", broken)
    with pytest.raises(RuntimeError, match="the device is lost"):
        driving.generate(engine, PROMPTS)
