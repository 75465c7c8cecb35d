"""Quantized safetensors load as the values that they stand for, or are refused by name."""

import contextlib
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from baton_config.settings import StartupError
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Checkpoint
from baton_engine.loading.model_spec import ModelSpec, check_tensors
from baton_engine.settings import EngineSettings
from benchmarks.testbed import checkpoints
from tests.engine import driving, peer_rounding, quantized
from tests.engine.checkpoint.test_checkpoints import PROMPT, edit
from tests.engine.families import EXPERTS
from tests.engine.quantized import AUTO_ROUND, FORMATS, GPTQ, INT4, INT8, MIXED, SPELLINGS


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    fields = EXPERTS | {"intermediate_size": 128, "num_experts_per_tok": 6, "dtype": "float32"}
    return checkpoints.write(tmp_path_factory.mktemp("plain"), "mixtral", **fields)


def quantize(plain, folder, make, config):
    """Returns the values of the matrices that it replaced."""
    torch.manual_seed(0)
    stored, values = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if "_proj" in name or ".experts." in name:
            tensors, values[name] = make(weight.shape)
            stored |= {name: None} | {
                name.replace("weight", own): each.contiguous() for own, each in tensors.items()
            }
    edit(shutil.copytree(plain, folder), stored, quantization_config=config)
    return values


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_decodes_exactly_and_runs(plain, tmp_path, cache_folder, kind):
    folder, config = tmp_path / "quantized", Config({"quantization_config": FORMATS[kind][1]})
    values = quantize(plain, folder, *FORMATS[kind])
    with contextlib.ExitStack() as files:
        checkpoint = Checkpoint(folder, tensor_files.open_all(folder, cache_folder, files), config)
        for name, expected in values.items():
            weight = checkpoint.weight(name, tuple(expected.shape))
            assert np.array_equal(weight.read(), expected)
            assert np.array_equal(weight[3::5].read(1), expected[8::5])
            assert (weight.encoding is None) == ("fp8" in kind)

    decoded = edit(shutil.copytree(plain, tmp_path / "decoded"), values)
    ours, expected = (driving.all_logprobs(driving.load(each), PROMPT) for each in (folder, decoded))
    errors = (ours - expected).abs().mean(-1)
    assert errors.mean() < 0.1
    if "fp8" in kind:  # decoded when it is loaded, so nothing else is rounded
        assert not errors.any()
        return

    # The weights are exact, so all of the error comes from rounding the activations to 8 bits.
    peer = driving.Oracle(decoded)
    peer.model.set_experts_implementation("eager")
    exact = peer.all_logprobs(PROMPT)
    routers = [layer.mlp.gate.weight for layer in peer.model.model.layers]
    with peer_rounding.q8_0_activations(exempt=[peer.model.lm_head.weight, *routers]):
        theirs = (peer.all_logprobs(PROMPT) - exact).abs().mean(-1)
    peer_rounding.assert_no_worse(errors, theirs, mean=1.2, worst=1.5)


@pytest.mark.parametrize("kind", SPELLINGS)
def test_another_spelling_of_a_format_decodes_exactly_and_leaves_no_tensor_unused(
    plain, tmp_path, cache_folder, kind
):
    values = quantize(plain, folder := tmp_path / "quantized", *SPELLINGS[kind])
    with contextlib.ExitStack() as files:
        config = ModelSpec.read(folder, EngineSettings(cache_dir=cache_folder), files).config
        checkpoint = Checkpoint(folder, tensor_files.open_all(folder, cache_folder, files), config)
        for name, expected in values.items():
            assert np.array_equal(checkpoint.weight(name, tuple(expected.shape)).read(), expected)


@pytest.mark.parametrize("kind", [*FORMATS, "modelopt's mix", "auto-round"])
def test_a_format_passes_the_check_of_its_header_alone(plain, tmp_path, cache_folder, kind):
    quantize(plain, folder := tmp_path / "quantized", *(FORMATS | SPELLINGS)[kind])
    data, settings = (folder / "model.safetensors").read_bytes(), EngineSettings(cache_dir=cache_folder)
    tensors = tensor_files.outline("model.safetensors", lambda at, size: data[at : at + size])
    check_tensors(folder, settings, tensors, "owner/name")
    del tensors[next(name for name in tensors if name.endswith(("weight_scale", "scales")))]
    with pytest.raises(StartupError, match=r"layers\.0"):
        check_tensors(folder, settings, tensors, "owner/name")


def test_a_mix_of_fp8_and_nvfp4_runs_as_its_values(plain, tmp_path):
    values = quantize(plain, tmp_path / "mixed", *SPELLINGS["modelopt's mix"])
    decoded = edit(shutil.copytree(plain, tmp_path / "decoded"), values)
    ours, expected = (
        driving.all_logprobs(driving.load(each), PROMPT) for each in (tmp_path / "mixed", decoded)
    )
    assert (ours - expected).abs().mean() < 0.1  # as for NVFP4 alone, whose activations have 8 bits


def test_memory_is_estimated_from_the_quantized_size(plain, cache_folder):
    def estimate(**overrides):
        settings = EngineSettings(
            cache_dir=cache_folder, hf_overrides={"intermediate_size": 2**14} | overrides
        )
        return ModelSpec.read(plain, settings).encoded_graph.weight_bytes()

    assert estimate(quantization_config=GPTQ) / estimate() == pytest.approx(4.625 / 32, rel=0.05)


@pytest.mark.parametrize(("quantization", "bits"), [("none", 32), ("int4", 4.3125)])
def test_a_tied_embedding_is_counted_once(plain, cache_folder, quantization, bits):
    def estimate(tied):
        sizes = {"vocab_size": 2**16, "hidden_size": 64, "tie_word_embeddings": tied}
        settings = EngineSettings(cache_dir=cache_folder, hf_overrides=sizes, quantization=quantization)
        return ModelSpec.read(plain, settings).encoded_graph.weight_bytes()

    assert estimate(tied=False) - estimate(tied=True) == 2**16 * 64 * bits / 8


def test_modelopts_own_file_stands_for_a_quantization_config(plain, tmp_path):
    quantize(plain, folder := tmp_path / "model", FORMATS["modelopt nvfp4"][0], None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(StartupError, match=r"come quantized \(modelopt\)"):
        driving.load(folder, quantization="int8")


def shuffled(shape):
    tensors, values = quantized.gptq(shape)
    return tensors | {"g_idx": tensors["g_idx"].flip(0)}, values


def biased(shape):
    tensors, values = quantized.gptq(shape)
    return tensors | {"bias": tensors["bias"] + 1}, values


@pytest.mark.parametrize(
    ("make", "config", "message"),
    [
        (quantized.gptq, GPTQ | {"desc_act": True}, "desc_act"),
        (shuffled, GPTQ, r"by model\.layers\.0\.self_attn\.q_proj\.g_idx"),
        (biased, GPTQ, r"w1\.bias.* has no place"),
        (quantized.gptq, GPTQ | {"bits": 3}, "bits 3"),
        (partial(quantized.gptq, bits=2), GPTQ, "codes of 2 bits"),
        (partial(quantized.gptq, group=8), GPTQ, "groups of 8 inputs"),
        (quantized.gptq, GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (quantized.awq, FORMATS["awq"][1] | {"version": "gemv"}, "version 'gemv'"),
        (partial(quantized.packed, bits=8, symmetric=False), INT8, "8-bit codes have zero points"),
        (quantized.packed, INT4 | {"format": "marlin-24"}, "format 'marlin-24'"),
        (quantized.packed, INT4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (quantized.packed, quantized.compressed("pack-quantized", actorder="group"), "actorder 'group'"),
        (quantized.packed, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'w4a8_awq'"),
        (quantized.packed, MIXED | {"quantized_layers": {"mlp": {"quant_algo": "INT4_AWQ"}}}, "'int4_awq'"),
        (quantized.gptq, AUTO_ROUND | {"extra_config": {"mlp": {"bits": 2}}}, "bits 2"),
        (quantized.gptq, AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (quantized.gptq, AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format"),
    ],
)
def test_what_cannot_be_held_exactly_is_refused_by_name(plain, tmp_path, make, config, message):
    quantize(plain, tmp_path / "model", make, config)
    with pytest.raises(StartupError, match=message):
        driving.load(tmp_path / "model", backend="reference")
