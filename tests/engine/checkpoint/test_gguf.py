"""A GGUF file is the model that it was made from, or is refused by name."""

import random
import re
import shutil
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.loading.restart import ModelChangedError
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_gateway.text.template import find_sources
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests import gguf_files
from tests.engine import driving, peer_rounding
from tests.gguf_files import load, save

PROMPT = random_prompt(50)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def answer(engine):
    return driving.generate(engine, [PROMPT])[0]


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("BF16", "bfloat16")])
def test_it_gives_the_bits_of_the_checkpoint_that_it_was_made_from(gguf_source, gguf_data, file, kind, dtype):
    assert answer(load(save(file, *gguf_data, lambda name: kind))) == answer(
        driving.load(gguf_source, dtype=dtype)
    )


def test_each_matrix_may_have_its_own_type(gguf_source, gguf_data, file):
    def kind(name):
        """By a tensor's name in the GGUF file or in transformers."""
        if re.search("attn_v|v_proj|embd|embed_tokens", name):
            return "Q8_0"
        return "Q5_1" if re.search("ffn_up|up_proj", name) else "Q4_0"

    def rounded(name, values):
        stored = gguf.GGMLQuantizationType[kind(name)]
        return gguf.dequantize(gguf.quantize(values, stored), stored) if values.ndim > 1 else values

    plain = save(
        file.with_stem("plain"),
        gguf_data[0],
        {name: rounded(name, each) for name, each in gguf_data[1].items()},
    )
    ours, expected = (
        driving.all_logprobs(load(each, dtype="float32"), PROMPT)
        for each in (save(file, *gguf_data, kind), plain)
    )
    errors = (ours - expected).abs().mean(-1)
    assert errors.mean() < 0.05

    # The weights are equal, so all of the error comes from rounding the activations to 8 bits.
    peer = driving.Oracle(gguf_source)
    for name, weight in peer.model.named_parameters():
        weight.data = torch.tensor(rounded(name, weight.detach().numpy()))
    exact = peer.all_logprobs(PROMPT)
    assert (exact - expected).abs().max() < 0.001
    with peer_rounding.q8_0_activations():
        theirs = (peer.all_logprobs(PROMPT) - exact).abs().mean(-1)
    peer_rounding.assert_no_worse(errors, theirs, mean=1.2, worst=1.5)


def test_quantized_weights_are_not_rounded_again(gguf_data, file):
    with pytest.raises(StartupError, match="--quantization int8 would round them again"):
        load(save(file, *gguf_data, lambda name: "Q8_0"), quantization="int8")


def test_the_tokenizer_template_and_defaults_come_from_the_file(gguf_source, gguf_data, file):
    more = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template.tool_use": "tools",
    }
    model = load_model(
        gguf_files.folder(save(file, gguf_data[0] | more, gguf_data[1])), "m", GatewaySettings()
    )
    original = load_model(gguf_source, "m", GatewaySettings())
    text = "<|im_start|>Twelve 12 größer 世界\n\n  ok<|im_end|>"
    ids = model.tokenizer.encode(text, add_special_tokens=True)
    assert ids == original.tokenizer.encode(text, add_special_tokens=True)
    assert model.tokenizer.decode(ids) == text
    assert find_sources(gguf_files.folder(file), None) == find_sources(gguf_source, None) | {
        "tool_use": "tools"
    }
    assert (model.defaults.temperature, model.defaults.top_k, model.eos_tokens) == (0.6, 20, {0, 2})


def test_a_later_start_does_not_read_the_header_again(gguf_data, file, monkeypatch):
    expected = load(save(file, *gguf_data)).fingerprint
    monkeypatch.delattr(sys.modules["baton_engine.checkpoint.gguf.header"], "read")
    assert load(file).fingerprint == expected


def test_a_replaced_file_is_another_model_and_never_runs_under_the_old_header(gguf_data, file):
    folder = gguf_files.folder(save(file, *gguf_data))
    before = driving.load(folder).fingerprint
    save(file, gguf_data[0], {name: -values for name, values in gguf_data[1].items()})
    with pytest.raises(ModelChangedError, match=r"model\.gguf was changed"):
        driving.load(folder)
    assert load(file).fingerprint != before


def test_a_file_in_parts_is_the_same_model_and_a_missing_part_is_named(gguf_data, file):
    first = save(file, *gguf_data, split_max_tensors=8)
    assert load(first).fingerprint == load(save(file, *gguf_data)).fingerprint
    with pytest.raises(StartupError, match="is part 2 of 3"):
        load(file.with_name("model-00002-of-00003.gguf").rename(file))
    with pytest.raises(StartupError, match=r"model-00002-of-00003\.gguf is not beside it"):
        load(first)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, r"llama\.attention\.max_alibi_bias is 8"),
        ({"prism.hadamard.block_size": 1024}, {}, r"sets prism\.hadamard\.block_size"),
        ({"prism.hadamard.version": 1}, {}, r"sets prism\.hadamard\.version"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, r"sets tokenizer\.ggml\.normalizer\.lowercase"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, {}, r"sets .*\.prepend_scheme"),
        ({"general.sampling.mirostat": 2}, {}, r"sets general\.sampling\.mirostat"),
        (
            {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64},
            {},
            r"sets general\.sampling\.penalty_last_n,",
        ),
        ({"general.type": "adapter"}, {}, r"general\.type is 'adapter'"),
        ({}, {"model.norm.weight": np.ones(64, np.float32)}, r"Two tensors .* model\.norm\.weight"),
        ({"llama.attention.causal": False}, {}, r"llama\.attention\.causal is False"),
        ({"llama.block_count": None}, {}, r"lacks llama\.block_count"),
        ({"llama.attention.head_count": 0}, {}, "is damaged"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, r"tokenizer\.ggml\.pre is 'bloom'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer is 'bert'"),
        ({}, {"blk.1.ffn_up.weight": None}, r"lack model\.layers\.1\.mlp\.up_proj\.weight"),
        ({}, {"blk.0.ssm_a.weight": np.ones(8, np.float32)}, r"0\.ssm_a\.weight, for which"),
        ({}, {"output_norm.weight": np.ones(8, np.float32)}, r"has the shape \(8,\)"),
        ({}, {"ternary.weight": np.ones((2, 256), np.float32)}, r"ternary\.weight is of type TQ2_0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gguf_data, file, metadata, tensors, message):
    save(
        file,
        gguf_data[0] | metadata,
        gguf_data[1] | tensors,
        lambda name: "TQ2_0" if "ternary" in name else "F32",
    )
    with pytest.raises(StartupError, match=message):
        load(file)


def test_the_keys_that_publishers_add_change_nothing(gguf_data, file):
    published = {
        "general.type": "model",
        "general.base_model.0.repo_url": "https://example.com/base",
        "general.tags": ["text-generation"],
        "general.sampling.mirostat": 0,
        "general.sampling.penalty_last_n": 64,
        "quantize.imatrix.entries_count": 14,
        "mradermacher.convert_type": "hf",
        "somebody.quantized_by": "somebody",
        "tokenizer.ggml.fim_pre_token_id": 1,
        "tokenizer.ggml.add_sep_token": False,
        "tokenizer.ggml.clean_spaces": True,
        "tokenizer.ggml.metaspace.prepend_scheme": "never",
        "tokenizer.ggml.add_padding_token": False,
        "tokenizer.ggml.remove_extra_whitespaces": False,
        "tokenizer.chat_templates": ["tool_use"],
    }
    plain = load(save(file.with_stem("plain"), *gguf_data))
    assert load(save(file, gguf_data[0] | published, gguf_data[1])).fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("metadata", "tensors"),
    [
        ({"llama.attention.head_count": [4, 4], "llama.attention.head_count_kv": [2, 2]}, {}),
        ({"llama.expert_count": 0, "llama.expert_used_count": 0, "llama.attention.clamp_kqv": 0.0}, {}),
        ({"llama.attention.sliding_window": 4096, "llama.rope.scaling.yarn_beta_fast": 32.0}, {}),
        ({"llama.attention.layer_norm_epsilon": 0.5, "llama.pooling_type": 0}, {}),
        ({"general.name": b"cut in the middle of \xe4\xb8"}, {}),
        (
            {"llama.block_count": 4, "llama.nextn_predict_layers": 2},
            {f"blk.{layer}.nextn.enorm.weight": np.ones(64, np.float32) for layer in (2, 3)},
        ),
    ],
)
def test_what_llama_cpp_overlooks_changes_nothing(gguf_data, file, metadata, tensors):
    plain = load(save(file.with_stem("plain"), *gguf_data))
    assert load(save(file, gguf_data[0] | metadata, gguf_data[1] | tensors)).fingerprint == plain.fingerprint


def test_the_old_key_of_linear_rope_scaling_counts(gguf_data, file):
    def fingerprint(key):
        return load(save(file, gguf_data[0] | {f"llama.rope.{key}": 4.0}, gguf_data[1])).fingerprint

    assert (
        fingerprint("scale_linear")
        == fingerprint("scaling.factor")
        != load(save(file, *gguf_data)).fingerprint
    )


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_fused_q_k_and_v_are_the_same_model_as_separate_ones(gguf_data, file, kind):
    tensors = gguf_data[1] | {
        f"blk.{layer}.attn_{part}.bias": checkpoints.noise(f"{layer} {part}", [width])
        for layer in range(2)
        for part, width in (("q", 64), ("k", 32), ("v", 32), ("output", 64))
    }
    separate = load(save(file, gguf_data[0], tensors, lambda name: kind)).fingerprint
    for name in [f"blk.{layer}.attn_qkv.{suffix}" for layer in range(2) for suffix in ("weight", "bias")]:
        tensors[name] = np.concatenate([tensors.pop(name.replace("qkv", part)) for part in "qkv"])
    assert load(save(file, gguf_data[0], tensors, lambda name: kind)).fingerprint == separate


def test_granite_4_without_mamba_layers_is_the_same_model_as_granite_3(gguf_data, file):
    granite = {key.replace("llama.", "granite."): value for key, value in gguf_data[0].items()}
    granite |= {"general.architecture": "granite", "granite.logit_scale": 4.0, "granite.residual_scale": 0.5}
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 1, "inner_size": 128, "time_step_rank": 8}
    unused = {f"granite.ssm.{key}": value for key, value in sizes.items()} | {
        "granite.attention.head_count_kv": [2, 2],
        "granite.expert_count": 0,
        "granite.expert_used_count": 0,
        "granite.expert_shared_feed_forward_length": 96,
        "granite.rope.scaling.finetuned": True,
    }
    expected = answer(load(save(file, granite, gguf_data[1])))
    assert answer(load(save(file, granite | unused, gguf_data[1]))) == expected


def test_a_vocabulary_is_mended_as_llama_cpp_mends_it(gguf_data, file):
    tokens = gguf_data[0]["tokenizer.ggml.tokens"]
    slips = {
        "tokenizer.ggml.pre": None,
        "tokenizer.ggml.tokens": [*tokens[:-2], "", ""],
        "tokenizer.ggml.token_type": [1] * (len(tokens) + 8),  # <|im_end|> too is marked as text
        "tokenizer.ggml.merges": [*gguf_data[0]["tokenizer.ggml.merges"], "lone"],
        "tokenizer.ggml.eos_token_id": 2**32 - 1,
        "tokenizer.ggml.bos_token_id": 5000,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.suppress_tokens": [7, 5000],
    }
    folder = gguf_files.folder(save(file, gguf_data[0] | slips, gguf_data[1]))
    model = load_model(folder, "m", GatewaySettings())
    assert model.tokenizer.encode("ab<|im_end|>", add_special_tokens=True) == [tokens.index("ab"), 2]
    assert (model.eos_tokens, model.tokenizer.size) == ({0, 2}, len(tokens))
    assert read_object(folder / "generation_config.json")["suppress_tokens"] == [7]


def test_kimis_vocabulary_needs_no_merges_and_is_cut_by_its_publishers_pattern(gguf_data, file):
    kimi = {"tokenizer.ggml.pre": "kimi-k2", "tokenizer.ggml.merges": None}
    folder = gguf_files.folder(save(file, gguf_data[0] | kimi, gguf_data[1]))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert backend.encode("abcd").tokens == ["ab", "cd"]
    text = "getHTTPUrl I'M 世界ok12345 ./\n/"
    words = [text[slice(*span)] for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert words == ["get", "HTTPUrl", " I'M", " ", "世界", "ok", "123", "45", " ./\n", "/"]


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (4, r"offset of the tensor blk\.0\.ffn_up\.weight is no multiple of 32"),
        (-32, r"tensor blk\.0\.ffn_up\.weight overlaps blk\.0\."),
        (32, r"overlaps blk\.0\.ffn_up\.weight"),
        (2**30, r"before the tensor blk\.0\.ffn_up\.weight does"),
        (None, r"before the tensor blk\.0\.ffn_up\.weight does"),  # so large that it would wrap around
    ],
)
def test_a_tensor_in_the_wrong_place_is_refused_by_name(gguf_data, file, shift, message):
    reader = gguf.GGUFReader(save(file, *gguf_data), "r+")
    offset = next(each for each in reader.tensors if each.name == "blk.0.ffn_up.weight").field.parts[5]
    offset[0] = 2**64 - 32 if shift is None else int(offset[0]) + shift
    reader.data.flush()
    with pytest.raises(StartupError, match=message):
        load(file)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"2", b"1")]
)
def test_a_damaged_file_in_the_cache_folder_is_written_again(gguf_data, file, damage):
    folder = gguf_files.folder(save(file, *gguf_data))
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, data in whole.items():
        path.write_bytes(damage(data))
        assert {each: each.read_bytes() for each in gguf_files.folder(file).iterdir()} == whole


def test_an_empty_file_in_place_of_the_cached_folder_is_replaced(gguf_data, file):
    expected = load(save(file, *gguf_data)).fingerprint
    shutil.rmtree(folder := gguf_files.folder(file))
    folder.touch()
    assert load(file).fingerprint == expected


def test_a_file_that_is_cut_anywhere_is_refused(gguf_data, file):
    whole = save(file, *gguf_data).read_bytes()
    for size in (0, 3, 20, 300, 9_000, 26_000, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:size])
        with pytest.raises(StartupError, match=r"Cannot read .*model\.gguf: it (ends after|does not begin)"):
            gguf_files.folder(file)


def test_a_damaged_header_gets_an_error_and_no_traceback(gguf_data, file):
    whole, draw, refused = save(file, *gguf_data).read_bytes(), random.Random(0), 0
    tensors_at = whole.index(b"tokenizer.ggml.eos_token_id")
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[draw.choice([draw.randrange(600), tensors_at + draw.randrange(1400)])] = draw.randrange(256)
        file.write_bytes(damaged)
        try:
            gguf_files.folder(file)
        except StartupError:
            refused += 1
    assert refused > 50
