"""MTP heads draft what transformers' own implementation does, and change no bit."""

import json
import math
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from baton_config.settings import StartupError
from baton_decode.settings import DecodeSettings
from baton_engine.loading.model_spec import Draft
from baton_engine.settings import EngineSettings, Speculation
from baton_engine.speculation.draft_length import DraftLengthPolicy, GrowingDraft
from benchmarks.testbed.checkpoints import noise
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.speculation.test_draft_model import written
from tests.engine.speculation.test_speculation import eager

FAMILIES = [
    "deepseek-v3",
    "glm-4.5",
    "glm-4.7-flash",
    "qwen3.5 in qwen3_5",
    "qwen3.5 with experts",
    "qwen3-next",
]
PROMPTS = [random_prompt(length) for length in (3, 40)]
# Among so few tokens even a head of random weights is often right.
FEW = {"max_tokens": 60, "logit_bias": ((30, 20.0), (31, 20.0))}


def with_head(folder, case):
    """Write a checkpoint, and add a seeded head under the names that the family's real ones have."""
    if case.startswith("qwen"):
        written(folder, case, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
        head, layer = "mtp.", "mtp.layers.0."
        own = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
    else:
        written(folder, case)
        head = layer = "model.layers.2."
        own = "enorm", "hnorm", "shared_head.norm", "eh_proj"
    tensors = load_file(path := folder / "model.safetensors")
    shapes = {f"{head}{name}.weight": (64, 128) if name == own[-1] else (64,) for name in own}
    for name, tensor in tensors.items():  # in each case, layer 1 is of the head's kind
        if found := re.search(r"model\.layers\.1\.(.*)", name):
            shapes[layer + found[1]] = tensor.shape
    for name, shape in shapes.items():
        values = torch.tensor(noise(name, shape))
        tensors[name] = (
            values * 1.5 / math.sqrt(shape[-1]) if len(shape) > 1 else 0.2 * values + ("norm" in name)
        )
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {case: with_head(tmp_path_factory.mktemp("mtp"), case) for case in FAMILIES}


def drafting(folder, sits_out=(), head="none", **settings):
    """Load an engine whose head drafts three tokens at every chance. `engine.drafts` lists them all."""
    drafts = []

    class Always(DraftLengthPolicy):
        def begin(self, acceptance, *_):
            drafts.append(GrowingDraft(acceptance, 0, 0))
            return None if len(drafts) in sits_out else drafts[-1]

    draft = Draft(folder, Speculation(method="mtp", num_speculative_tokens=3, quantization=head))
    with mock.patch("baton_engine.speculation.draft_model.DraftLengthPolicy", Always):
        engine = eager(folder, draft=draft, **settings)
    engine.drafts, engine.head_engine = drafts, engine._proposer._engine
    return engine


class HeadOracle:
    """transformers' head, without a cache, over the tokens after the prompt."""

    def __init__(self, folder, prompt, output):
        model = driving.Oracle(folder).model
        config = model.config.get_text_config()
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        config.mtp_mlp_layer_types = ["sparse"]
        if not hasattr(config, "linear_num_key_heads"):  # it expects the head at the real models' depth
            model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
        self._head, self._output, self._first = MtpModel.from_pretrained(model), output, len(prompt)
        states = model(torch.tensor([prompt + output]), output_hidden_states=True).hidden_states[-1]
        self._states = states[:, len(prompt) - 1 :]

    def logprobs(self, num_known, draft):
        tokens, states = self._output[:num_known], self._states[:, :num_known]
        for token in draft:
            positions = self._first + torch.arange(len(tokens))[None]
            own = self._head.forward_layer(0, states, positions, None, input_ids=torch.tensor([tokens]))
            yield self._head.shared_head(own[0, -1]).log_softmax(-1)[token].item()
            tokens, states = [*tokens, token], torch.cat([states, own[:, -1:]], 1)


@pytest.mark.parametrize(
    ("case", "backend"), [*((case, "cpu") for case in FAMILIES), ("glm-4.5", "reference")]
)
@torch.no_grad()
def test_every_draft_token_has_the_log_probability_that_transformers_gives_it(folders, case, backend):
    engine, prompt = drafting(folders[case], dtype="float32", backend=backend), PROMPTS[1]
    results = {driving.add(engine, prompt, range(40, 60), logit_bias=FEW["logit_bias"]): []}
    (picks,), nums_known = results.values(), []
    while driving.is_busy(engine):
        nums_known.append(len(picks))
        driving.step(engine, results)
    oracle = HeadOracle(folders[case], prompt, [pick.token for pick in picks])
    for num_known, draft in zip(nums_known[1:], engine.drafts, strict=True):
        expected = list(oracle.logprobs(num_known, [each.token for each in draft.tokens]))
        assert [each.logprob for each in draft.tokens] == pytest.approx(expected, abs=1e-3)
        assert len(expected) == min(3, 20 - num_known)
    assert engine.counters["drafted_tokens"] > engine.counters["accepted_draft_tokens"] > 0


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("deepseek-v3", {"max_num_batched_tokens": 7}),
        ("glm-4.5", {"quantization": "int8", "kv_cache_dtype": "fp8"}),
        ("qwen3.5 in qwen3_5", {"quantization": "int4"}),
    ],
)
def test_a_head_changes_neither_a_bit_nor_the_fingerprint(folders, case, settings, caplog):
    plain = driving.load(folders[case], speculation=False, **settings)
    engine = drafting(folders[case], sits_out=range(20, 100), head=None, **settings)
    assert engine.fingerprint == plain.fingerprint
    for sampling in ({"scored": True}, {"temperature": 2.0, "seed": 1, "frequency_penalty": 0.1}):
        expected = driving.generate(plain, PROMPTS, **FEW, **sampling)
        assert driving.generate(engine, PROMPTS, **FEW, **sampling) == expected
    assert engine.counters["drafted_tokens"] > engine.counters["accepted_draft_tokens"] > 0
    engine.step()
    assert engine.head_engine.stats().num_blocks_in_use == 0 and "failed" not in caplog.text


def test_a_head_has_the_targets_noise_even_after_it_has_sat_out_many_steps(folders):
    """At this temperature the noise alone picks each token."""
    engine = drafting(folders["glm-4.5"], sits_out=range(3, 50))
    driving.generate(engine, PROMPTS[1:], max_tokens=80, temperature=1e9, seed=4)
    assert engine.counters["accepted_draft_tokens"] == engine.counters["drafted_tokens"] > 20


def test_a_head_whose_pool_is_full_drafts_for_some_and_fails_none(folders, caplog):
    plain, prompts = driving.load(folders["glm-4.5"], speculation=False), [[1], [2], [3], [4]]
    engine = drafting(folders["glm-4.5"], kv_cache_memory=16 * plain.spec.cache.block_bytes)
    assert driving.generate(engine, prompts, **FEW) == driving.generate(plain, prompts, **FEW)
    assert engine.head_engine.counters["preemptions"] > 0 and "failed" not in caplog.text


def test_a_model_without_a_head_or_with_anothers_is_refused_by_name(folders, tiny_llama, tmp_path):
    with pytest.raises(StartupError, match="no MTP head for models of type 'llama'"):
        drafting(tiny_llama)
    with pytest.raises(StartupError, match=r"MTP head.* lack model\.layers\.2\."):
        drafting(written(tmp_path, "glm-4.5"))
    with pytest.raises(StartupError, match="model_type is glm4_moe, and this model's is deepseek_v3"):
        driving.load(folders["deepseek-v3"], draft=Draft(folders["glm-4.5"], Speculation(method="mtp")))


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"])
def test_vllms_spellings_ask_for_the_head_of_the_same_revision(method):
    config = Speculation.parse(json.dumps({"method": method, "num_speculative_tokens": 2}))
    assert DecodeSettings(speculative_config=config).speculation == Speculation(
        method="mtp", num_speculative_tokens=2
    )
    head = config.applied_to(EngineSettings(revision="v2", hf_overrides={"rope_theta": 9}))
    assert (head.revision, head.hf_overrides) == ("v2", {"rope_theta": 9})


def test_a_recurrent_models_head_rests_while_a_request_waits_for_the_blocks_of_its_drafts(folders):
    engine = drafting(folders["qwen3.5 with experts"], max_num_seqs=1)
    results = {driving.add(engine, [token], range(1, 9)): [] for token in (1, 2)}
    for _ in range(7):
        driving.step(engine, results)
    assert engine.head_engine.stats().num_steps == 0
    driving.finish(engine, results)
    assert engine.counters["drafted_tokens"] > 0
