"""Whole models on the Triton kernels: accuracy against transformers, and the promise."""

import pytest
import torch

from baton_config.settings import StartupError
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.families import CASES
from tests.kernels.triton.card import INTERPRETED, swept

PROMPTS = [random_prompt(length) for length in ((1, 40) if INTERPRETED else (1, 36, 38, 95, 290, 1100))]
OUTPUT = {"max_tokens": 3 if INTERPRETED else 40}


@pytest.fixture(scope="module", params=swept(CASES, ["qwen2"]))
def folder(request, tmp_path_factory):
    family, fields = CASES[request.param]
    return checkpoints.write(tmp_path_factory.mktemp(family), family, **fields)


@pytest.mark.usefixtures("self_test")
def test_it_is_within_a_thousandth_of_transformers(folder):
    oracle, engine = driving.Oracle(folder), driving.load(folder, dtype="float32", backend="triton")
    for prompt, picks in zip(PROMPTS, driving.generate(engine, PROMPTS, **OUTPUT), strict=True):
        assert oracle.error(prompt, picks) < 0.001


@pytest.mark.parametrize(
    ("dtype", "kv"),
    [("float32", "fp8")]
    if INTERPRETED
    else [(d, kv) for d in ("float32", "bfloat16") for kv in ("auto", "fp8", "int8")],
)
def test_its_bits_do_not_depend_on_batch_chunk_cache_or_speculation(folder, dtype, kv):
    sampled, numerics = {"temperature": 0.5, "seed": 5, **OUTPUT}, {"dtype": dtype, "kv_cache_dtype": kv}
    cold = driving.load(folder, backend="triton", **numerics, enable_prefix_caching=False, speculation=False)
    alone = [driving.generate(cold, [prompt], **sampled)[0] for prompt in PROMPTS]
    engine = driving.load(folder, backend="triton", **numerics, max_num_batched_tokens=29)
    for _ in range(2):
        assert driving.generate(engine, PROMPTS, **sampled) == alone
    assert engine.counters["cached_tokens"] > 0


@pytest.mark.skipif(INTERPRETED, reason="hardware: bfloat16 needs a GPU")
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(tmp_path):
    folder, tokens = checkpoints.write(tmp_path, "llama"), random_prompt(512)
    truth = driving.Oracle(folder).all_logprobs(tokens)
    ours = driving.all_logprobs(driving.load(folder, backend="triton"), tokens)
    theirs = driving.Oracle(folder, torch.bfloat16).all_logprobs(tokens)
    assert (ours - truth).abs().mean() <= (theirs - truth).abs().mean()


def test_what_the_device_cannot_run_is_refused_at_the_start(tmp_path, monkeypatch):
    from baton_kernels.triton.device import Device

    folder = checkpoints.write(tmp_path, "llama")
    for device in (Device("cuda", "Tesla T4", 75), Device("interpreter", "interpreter")):
        monkeypatch.setattr(Device, "find", lambda device=device: device)
        with pytest.raises(StartupError, match=r"bfloat16.* Use --dtype float32"):
            driving.load(folder, backend="triton")
