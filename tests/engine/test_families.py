"""Every architecture and kind of rope, on small seeded checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_kernels.step import Chunk
from tests import checkpoints
from tests.answers import random_prompt
from tests.engine import driving

WINDOW = 37  # no multiple of a block
PROMPTS = [random_prompt(length) for length in (1, WINDOW - 1, WINDOW + 1, 95, 290)]


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 2048}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 48}
PARTIAL = checkpoints.longrope(12, checkpoints.BOUNDARY)
PARTIAL["rope_parameters"]["partial_rotary_factor"] = 0.75

CASES = {
    "llama in float16 shards": ("llama", {"dtype": "float16", "shard": "100KB", "attention_bias": True}),
    "llama 3": ("llama", rope("llama3", low_freq_factor=4.0, high_freq_factor=32.0, **SCALED)),
    "linear": ("llama", {"dtype": "float32", "tie_word_embeddings": True, **rope("linear", factor=3.0)}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", rope("yarn", **SCALED)),
    "qwen3, yarn with a factor": ("qwen3", {"head_dim": 32, **rope("yarn", attention_factor=0.8, **SCALED)}),
    "phi-3.5": (
        "phi3",
        {
            "hidden_size": 192,
            "num_attention_heads": 2,
            "sliding_window": WINDOW,
            **checkpoints.longrope(48, checkpoints.BOUNDARY),
        },
    ),
    "phi-4-mini": ("phi3", {"hidden_size": 128, "tie_word_embeddings": True, **PARTIAL}),
    "minimax-m2": ("minimax_m2", EXPERTS | rope("default", partial_rotary_factor=0.5)),
}


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    family, fields = CASES[request.param]
    return checkpoints.write(tmp_path_factory.mktemp(family), family, **fields)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_is_within_a_thousandth_of_transformers(folder, backend):
    oracle, engine = driving.Oracle(folder), driving.load(folder, dtype="float32", backend=backend)
    for prompt, picks in zip(PROMPTS, driving.generate(engine, PROMPTS), strict=True):
        assert oracle.error(prompt, picks) < 0.001


def test_attention_matters_enough_for_that_to_show_a_fault(folder, monkeypatch):
    engine = driving.load(folder, dtype="float32")
    run = engine.runner.run

    def with_a_key_missing(chunks, draws):
        return run([Chunk(c.tokens, max(0, c.position - 1), *c[2:]) for c in chunks], draws)

    monkeypatch.setattr(engine.runner, "run", with_a_key_missing)
    (picks,) = driving.generate(engine, PROMPTS[-1:])
    assert driving.Oracle(folder).error(PROMPTS[-1], picks) > 0.05


@pytest.mark.parametrize("kv", ["auto", "fp8"])
def test_its_bits_do_not_depend_on_batch_chunk_threads_or_cache(folder, kv):
    sampled = {"temperature": 1.0, "seed": 5}
    cold = driving.load(folder, kv_cache_dtype=kv, threads=1, enable_prefix_caching=False)
    alone = [driving.generate(cold, [prompt], **sampled)[0] for prompt in PROMPTS]
    engine = driving.load(folder, kv_cache_dtype=kv, threads=3, max_num_batched_tokens=29)
    assert driving.generate(engine, PROMPTS, **sampled) == alone
    assert driving.generate(engine, PROMPTS, **sampled) == alone
    assert engine.counters["cached_tokens"] > 0


def test_a_window_one_token_too_wide_would_show(tmp_path):
    checkpoints.write(tmp_path, "mistral", sliding_window=WINDOW)
    engine = driving.load(tmp_path, dtype="float32", hf_overrides={"sliding_window": WINDOW + 1})
    (picks,) = driving.generate(engine, PROMPTS[2:3])
    assert driving.Oracle(tmp_path).error(PROMPTS[2], picks) > 0.01


def test_block_scaled_fp8_weights_load_as_their_products(tmp_path):
    plain = checkpoints.write(tmp_path / "plain", "minimax_m2", dtype="float32", **EXPERTS)
    quantized = shutil.copytree(plain, tmp_path / "fp8")
    weights = load_file(plain / "model.safetensors")
    stored = dict(weights)
    for name in [name for name in weights if "_proj" in name or ".experts." in name]:
        rows, columns = weights[name].shape
        grid = (-(-rows // 32), -(-columns // 40))
        scales = torch.linspace(0.003, 0.02, grid[0] * grid[1]).reshape(grid)
        spread = torch.kron(scales, torch.ones(32, 40))[:rows, :columns]
        codes = (weights[name] / spread).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv": scales}
        weights[name] = codes.float() * spread
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 40]}
    (quantized / "config.json").write_text(json.dumps(config))

    (picks,) = driving.generate(driving.load(quantized), PROMPTS[-1:])
    assert driving.Oracle(plain).error(PROMPTS[-1], picks) < 0.001
