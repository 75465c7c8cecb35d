"""The failures that Baton exists to end, for every type of KV and for int8 weights, through real workers."""

from contextlib import ExitStack

import pytest

from benchmarks import longrope_model
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import ask, at_once, counter, wait_for_counter
from benchmarks.testbed.checkpoints import BOUNDARY
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt
from tests.paths import ROOT

NUMERICS = (*(f"--kv-cache-dtype={kv}" for kv in ("auto", "fp8", "fp8_e5m2", "int8")), "--quantization=int8")
TEXT = " ".join((ROOT / "LICENSE").read_text().split())


@pytest.fixture(scope="module")
def fleet_of():
    """New workers with these flags. A model's gateway, which is the slowest to start, is kept."""
    fleets = {}

    def start(model, *flags):
        if model not in fleets:
            fleets[model] = stack.enter_context(Fleet(model, prefill=[flags], decode=[flags]))
        else:
            for worker in fleets[model].workers:
                worker.restart(flags, wait=False)
            fleets[model].wait_ready()
        return fleets[model]

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def trained(smollm, tmp_path_factory):
    """SmolLM2 as a Phi-3, with the real boundary of 4,096."""
    return longrope_model.write(smollm, tmp_path_factory.mktemp("longrope"), 4096)


@pytest.fixture(scope="module")
def minimax(smollm, tmp_path_factory):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 32}
    return checkpoints.write(tmp_path_factory.mktemp("minimax"), "minimax_m2", tokenizer=smollm, **experts)


@pytest.fixture(scope="module", params=NUMERICS)
def numerics(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(fleet_of, tiny_longrope, numerics):
    return fleet_of(tiny_longrope, numerics)


@pytest.fixture(scope="module")
def early(fleet_of, trained, numerics):
    """The trained model with its boundary moved near."""
    overrides = f'{{"original_max_position_embeddings": {BOUNDARY}}}'
    return fleet_of(trained, numerics, "--hf-overrides", overrides)


def tokenized(fleet, text):
    return fleet.post("/tokenize", {"prompt": text}).json()["tokens"]


def assert_leads_on_like_a_fresh_prompt(fleet, prompt, answer, boundary):
    """A prompt past the boundary has never had `short` KV, so it cannot have kept any."""
    kept = boundary + 1 - len(prompt)
    fresh = ask(fleet, prompt + answer.tokens[:kept], max_tokens=len(answer.tokens) - kept)
    assert fresh == (answer.tokens[kept:], answer.logprobs[kept:])


def test_rope_crossing(fleet):
    prompts = [random_prompt(BOUNDARY - n) for n in range(16)]
    before = counter(fleet, "decode", "crossings")
    answers = at_once(lambda prompt: ask(fleet, prompt, max_tokens=30), prompts)
    wait_for_counter(fleet, "decode", "crossings", before + 16)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_leads_on_like_a_fresh_prompt(fleet, prompt, answer, BOUNDARY)
    assert fleet.status()["transfers"]["recomputed"] == {}


def test_scoring_a_generated_text_gives_its_bits_again_across_the_boundary(fleet):
    prompt = random_prompt(20)
    tokens, logprobs = ask(fleet, prompt, max_tokens=256, temperature=1, seed=3)
    assert ask(fleet, prompt + tokens, max_tokens=0, echo=True).logprobs[20:] == logprobs


def test_fp8_long_context(early):
    """Past the boundary, trained weights still copy a passage from before it."""
    passage = tokenized(early, TEXT)[300:345]
    prompt = passage * 2 + passage[:5]
    answer = ask(early, prompt, max_tokens=20)
    assert answer.tokens == passage[5:25]
    assert_leads_on_like_a_fresh_prompt(early, prompt, answer, BOUNDARY)


def test_warm_cache_loop(fleet_of, minimax, numerics):
    prompt, fleet = random_prompt(150), fleet_of(minimax, numerics)
    accepted = fleet.status()["transfers"]["accepted"]
    cold, warm = (ask(fleet, prompt, max_tokens=64, cache_salt="one") for _ in range(2))
    assert warm == cold
    assert wait_for_counter(fleet, "decode", "cached_tokens", 144) == 144
    assert fleet.status()["transfers"]["accepted"] == accepted + 1
    fleet.prefills[0].kill()
    assert ask(fleet, prompt, max_tokens=64) == cold


@pytest.mark.bits
def test_rope_crossing_and_fp8_long_context_at_the_real_boundary(trained):
    flags = ["--kv-cache-dtype", "fp8_e5m2"]
    with Fleet(trained, prefill=[flags], decode=[flags]) as fleet:
        text = tokenized(fleet, TEXT)[:1500] * 3
        answer = ask(fleet, text[:4090], max_tokens=15)
        assert wait_for_counter(fleet, "decode", "crossings", 1) == 1
        assert fleet.status()["transfers"] == {"accepted": 2, "recomputed": {}, "rejected": {}}
        assert_leads_on_like_a_fresh_prompt(fleet, text[:4090], answer, 4096)
    assert answer.tokens == text[4090:4105]  # it goes on copying, from 1,500 tokens back
