"""Small seeded checkpoints of every family, as llama.cpp converts, quantizes and splits them."""

import contextlib
import json
import sys

import numpy as np
import pytest
import tokenizers

from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.gguf import header
from baton_engine.checkpoint.gguf.config import ARCHITECTURES
from baton_kernels import ggml
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests import gguf_files
from tests.engine import driving
from tests.engine.families import CASES, FULL, SLIDING
from tests.llama_cpp import programs
from tests.paths import ROOT

pytestmark = pytest.mark.timeout(900)

PROMPTS = [random_prompt(length) for length in (40, 150)]
# What a GGUF file has no key for is set to what the published models have.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "gemma 3 in gemma3": {
        "query_pre_attn_scalar": 256,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING] * 5 + [FULL],
    },
    "qwen3 with experts": {"mlp_only_layers": []},
    "gpt-oss": {"swiglu_limit": 7.0},
    "minimax-m2": {"rotary_dim": 16},
    "lfm2 with experts": {"routed_scaling_factor": 1.0},
}
# The converter knows only the published configs' spellings.
SPELT = {
    "granite 4": {"layer_types": ["mamba", "attention"]},
    "glm-4.7-flash": {"first_k_dense_replace": 1},
    "nemotron-h": {"hybrid_override_pattern": "*M-M", "num_hidden_layers": 4}
    | dict.fromkeys(("layers_block_type", "num_experts_per_tok"), ...),
}
CONVERTED = {case: CASES[case] for case in CASES if case != "ministral"}  # which llama.cpp does not convert
for name, experts in {"granite 4, attention alone": 0, "granite 4, attention and experts": 6}.items():
    own = {"layer_types": [FULL] * 2, "position_embedding_type": "rope", "num_local_experts": experts}
    CONVERTED[name] = (
        "granitemoehybrid",
        CASES["granite 4"][1] | own | {"num_experts_per_tok": min(experts, 2)},
    )
    SPELT[name] = {"layer_types": ["attention"] * 2}
FUSED = ["llama 3", "qwen2", "gemma 4 with shared KV", "qwen3.5 in qwen3_5", "gpt-oss", "nemotron-h"]
WIDE = {"hidden_size": 256, "intermediate_size": 512}  # K-quants need multiples of 256


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, its folder, which has the GGUF file too."""
    folders = {}
    for case, (family, fields) in {
        **CONVERTED,
        "wide": ("llama", WIDE),
    }.items():
        folder = checkpoints.write(
            tmp_path_factory.mktemp(family), family, **fields | AS_PUBLISHED.get(case, {})
        )
        folders[case] = checkpoints.write_tokenizer(folder)
        config = json.loads((folder / "config.json").read_text()) | SPELT.get(case, {})
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    programs.convert(
        *((folder, folder / "model.gguf", "--outtype", "f32") for folder in folders.values()),
        *((folders[case], folders[case] / "fused.gguf", "--outtype", "f32", "--fuse-qkv") for case in FUSED),
    )
    return folders


def weights(file, cache_folder):
    """Each tensor's values, and the encodings that occur."""
    with contextlib.ExitStack() as files:
        found = tensor_files.open_all(gguf_files.folder(file), cache_folder, files)
        return {name: each.read() for name, each in found.items()}, {each.encoding for each in found.values()}


def test_every_architecture_has_a_case(converted):
    found = {
        gguf_files.metadata(folder / "model.gguf")["general.architecture"] for folder in converted.values()
    }
    assert found == set(ARCHITECTURES) - {"nemotron_h"}  # the converter now calls every one nemotron_h_moe


@pytest.mark.parametrize("case", CONVERTED)
def test_a_converted_family_is_within_a_thousandth_of_transformers(converted, case):
    oracle, engine = driving.Oracle(converted[case]), gguf_files.load(converted[case] / "model.gguf")
    for prompt, picks in zip(PROMPTS, driving.generate(engine, PROMPTS), strict=True):
        assert oracle.error(prompt, picks) < 0.001


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        *((kind, kind) for kind in ("Q8_0", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS")),
        *((kind, kind) for kind in ("Q2_K", "IQ3_S")),  # the other small types need an importance matrix
        ("Q3_K_M", "Q3_K"),
        ("Q4_K_M", "Q4_K"),
        ("Q5_K_M", "Q5_K"),
        ("MXFP4_MOE", "MXFP4"),
        ("F16", None),
        ("BF16", None),
    ],
)
def test_a_type_decodes_as_llama_cpp_decodes_it(converted, cache_folder, kind, stored):
    file = programs.quantize(converted["gpt-oss" if stored == "MXFP4" else "wide"] / "model.gguf", kind)
    values, encodings = weights(file, cache_folder)
    expected, _ = weights(programs.quantize(file, "F32"), cache_folder)
    assert (stored and ggml.TYPES[stored][0]) in encodings
    assert values.keys() == expected.keys()
    assert [name for name in values if not np.array_equal(values[name], expected[name])] == []


@pytest.mark.parametrize("case", FUSED)
def test_a_file_with_fused_q_k_and_v_is_the_same_model(converted, case):
    fused, separate = (converted[case] / name for name in ("fused.gguf", "model.gguf"))
    assert header.read([fused]).tensors.keys() != header.read([separate]).tensors.keys()
    assert gguf_files.load(fused).fingerprint == gguf_files.load(separate).fingerprint


def test_a_file_in_parts_is_the_same_model(converted, tmp_path):
    whole = converted["llama 3"] / "model.gguf"
    programs.run("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "model")
    first, *_, last = sorted(tmp_path.iterdir())
    assert gguf_files.load(first).fingerprint == gguf_files.load(last).fingerprint
    assert gguf_files.load(first).fingerprint == gguf_files.load(whole).fingerprint


def test_smollm2_from_a_q8_0_file_keeps_the_logprobs_of_greedy_tokens_near_float32(smollm, tmp_path):
    file = tmp_path / "model.gguf"
    converter = programs.source() / "convert_hf_to_gguf.py"
    programs.run(sys.executable, converter, smollm, "--outfile", file, "--outtype", "q8_0")
    text = (ROOT / "LICENSE").read_text()
    prompt = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids[:128]
    (picks,) = driving.generate(gguf_files.load(file), [prompt], max_tokens=128)
    error = driving.Oracle(smollm).mean_error(prompt, picks)
    print(f"error {error:.4f}")
    assert error < 0.07
