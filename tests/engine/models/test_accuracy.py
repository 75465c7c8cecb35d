"""SmolLM2-135M against transformers in float32, on the first 512 tokens of the GPL."""

from pathlib import Path

import pytest
import tokenizers
import torch

from tests.engine import driving
from tests.paths import ROOT

GPL = Path("/usr/share/common-licenses/GPL-3")

# The mean error when transformers' own keys and values are rounded, with a scale for each token and head.
SIMULATED = {"int8": 0.026, "fp8_e4m3": 0.064, "fp8_e5m2": 0.137}


@pytest.fixture(scope="module")
def tokens(smollm):
    text = (GPL if GPL.exists() else ROOT / "LICENSE").read_text()
    return tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids[:512]


@pytest.fixture(scope="module")
def truth(smollm, tokens):
    return driving.Oracle(smollm).all_logprobs(tokens)


@pytest.fixture
def distance(truth, tokens):
    def measure(logprobs):
        """Mean KL divergence, and mean error in the log-probability of the text's own tokens."""
        divergence = (truth.exp() * (truth - logprobs)).sum(-1).mean()
        error = (truth - logprobs)[range(len(tokens) - 1), tokens[1:]].abs().mean()
        print(f"KL {divergence:.5f}, error {error:.4f}")
        return float(divergence), float(error)

    return measure


def test_float32_is_within_a_thousandth_on_every_logprob(smollm, tokens, truth):
    largest = (driving.all_logprobs(driving.load(smollm, dtype="float32"), tokens) - truth).abs().max()
    print(f"largest error {largest:.5f}")
    assert largest < 0.001


def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(smollm, tokens, distance):
    ours = distance(driving.all_logprobs(driving.load(smollm), tokens))
    theirs = distance(driving.Oracle(smollm, torch.bfloat16).all_logprobs(tokens))
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]


@pytest.mark.skipif(not GPL.exists(), reason=f"the figures are for {GPL}")
@pytest.mark.parametrize("kv", SIMULATED)
def test_eight_bit_kv_loses_little_more_than_its_rounding(smollm, tokens, distance, kv):
    _, error = distance(
        driving.all_logprobs(driving.load(smollm, dtype="float32", kv_cache_dtype=kv), tokens)
    )
    assert error <= 1.3 * SIMULATED[kv]


@pytest.mark.skipif(not GPL.exists(), reason=f"the figures are for {GPL}")
def test_int8_weights_lose_little_more_than_q8_0(smollm, tokens, distance):
    """q8_0 rounds weights and activations in runs of 32, each with a float16 scale."""

    def q8_0(x):
        runs = x.unflatten(-1, (-1, 32))
        scales = (runs.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        return ((runs / scales).round() * scales.half()).flatten(-2)

    simulated = driving.Oracle(smollm)
    for layer in simulated.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, weight=layer.weight: q8_0(x) @ q8_0(weight).T
    ours, _ = distance(driving.all_logprobs(driving.load(smollm, quantization="int8"), tokens))
    assert ours <= 1.2 * distance(simulated.all_logprobs(tokens))[0]


def test_int4_keeps_the_logprobs_of_greedy_tokens_near_float32(smollm, tokens):
    (picks,) = driving.generate(driving.load(smollm, quantization="int4"), [tokens[:128]], max_tokens=128)
    error = driving.Oracle(smollm).mean_error(tokens[:128], picks)
    print(f"error {error:.4f}")
    assert error < 0.35
