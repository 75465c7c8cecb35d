"""SmolLM2-135M against transformers in float32, on the first 512 tokens of the GPL."""

from pathlib import Path

import pytest
import tokenizers
import torch

from tests.engine import driving, peer_rounding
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


@pytest.fixture(scope="module")
def q4_0(smollm):
    """The log-probabilities of llama.cpp's Q4_0, which keeps this model's tied embedding in Q8_0."""
    oracle = driving.Oracle(smollm)
    for name, weight in oracle.model.named_parameters():
        if weight.ndim == 2:
            weight.data = peer_rounding.rounded(weight, "Q8_0" if "embed" in name else "Q4_0")
    return peer_rounding.q8_0_activations()(oracle.all_logprobs)


@pytest.fixture(scope="module")
def int4(smollm):
    return driving.load(smollm, quantization="int4")


@pytest.mark.skipif(not GPL.exists(), reason=f"the figures are for {GPL}")
def test_int4_is_nearer_to_float32_than_q4_0(tokens, truth, int4, q4_0):
    ours, theirs = (
        (truth.exp() * (truth - logprobs)).sum(-1)
        for logprobs in (driving.all_logprobs(int4, tokens), q4_0(tokens))
    )
    peer_rounding.assert_no_worse(ours, theirs, mean=0.6, worst=1)


def test_int4_keeps_the_logprobs_of_greedy_tokens_nearer_to_float32_than_q4_0(smollm, tokens, int4, q4_0):
    (sampled,) = driving.generate(int4, [tokens[:128]], max_tokens=128)
    answer = [each.token for each in sampled]
    exact, theirs = (
        logprobs(tokens[:128] + answer[:-1], last=128)[range(128), answer]
        for logprobs in (driving.Oracle(smollm).all_logprobs, q4_0)
    )
    errors = (torch.tensor([each.logprob for each in sampled]) - exact).abs()
    assert errors.mean() < 0.35
    peer_rounding.assert_no_worse(errors, (theirs - exact).abs(), mean=1, worst=1)
