"""Published models fit an 80 GB card, or are refused, by their configs alone.

The shapes and quantization settings are those of the copies of their configs in ai-dynamo/aiconfigurator.
Qwen3-32B-AWQ has Qwen3-32B's shape and AutoAWQ's usual settings. The checkpoints' sizes are as public
repositories quote them.
"""

import json
from typing import NamedTuple

import pytest

from baton_config.settings import StartupError
from baton_engine.loading import devices, placement, preflight
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings

CARD = devices.Card("card of 80 GB", 79 * 2**30, has_bfloat16=True)


def shape(family, layers, hidden, heads, kv_heads, head_size, vocabulary, positions, **others):
    return {
        "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden, "head_dim": head_size,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "max_position_embeddings": positions, "dtype": "bfloat16", "tie_word_embeddings": False,
    } | others  # fmt: skip


def nvfp4(*unquantized):
    return {"quantization_config": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", *unquantized]}}


def gpt_oss(layers, experts):
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return shape(
        "gpt_oss", layers, 2880, 64, 8, 64, 201088, 131072, intermediate_size=2880, num_local_experts=experts,
        num_experts_per_tok=4, sliding_window=128,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": unquantized},
    )  # fmt: skip


LLAMA_8B = shape("llama", 32, 4096, 32, 8, 128, 128256, 131072, intermediate_size=14336)
LLAMA_70B = shape("llama", 80, 8192, 64, 8, 128, 128256, 131072, intermediate_size=28672)
QWEN3_32B = shape("qwen3", 64, 5120, 64, 8, 128, 151936, 40960, intermediate_size=25600)
QWEN3_30B = shape(
    "qwen3_moe", 48, 2048, 32, 4, 128, 151936, 40960, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=768,
)  # fmt: skip
QWEN3_5_27B = shape(
    "qwen3_5_text", 64, 5120, 24, 4, 256, 248320, 262144, intermediate_size=17408, linear_num_key_heads=16,
    linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128, full_attention_interval=4,
)  # fmt: skip
GEMMA4_31B = shape(
    "gemma4_text", 60, 5376, 32, 16, 256, 262144, 262144, intermediate_size=21504, global_head_dim=512,
    num_global_key_value_heads=4, attention_k_eq_v=True, sliding_window=1024, hidden_size_per_layer_input=0,
    tie_word_embeddings=True, layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10,
) | nvfp4(*(f"model.language_model.layers.{layer}.self_attn*" for layer in range(60)))  # fmt: skip
NEMOTRON_30B = shape(
    "nemotron_h", 52, 2688, 32, 2, 128, 131072, 262144, mamba_num_heads=64, mamba_head_dim=64, n_groups=8,
    hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", ssm_state_size=128,
    n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
) | nvfp4(
    *(f"backbone.layers.{at}.mixer.{name}_proj" for at in (5, 12, 19, 26, 33, 42) for name in "qkvo"),
    *(f"backbone.layers.{at}.mixer.{name}_proj" for at in (4, 11, 18, 25, 32, 41) for name in ("in", "out")),
)  # fmt: skip
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}}


class Published(NamedTuple):
    config: dict
    checkpoint: float  # GB
    difference: float = 0  # GB that a card holds more of than the checkpoint, worked out from the formats
    rounding: float = 0.05  # of the checkpoint's size; and a card holds vectors and routers in float32


def gigabytes(weights, bits):
    return weights * bits / 8e9


# A row of 2,880 inputs is padded to 2,944, and a scale for 32 takes 16 bits in place of 8.
MXFP4_GROWTH = 4.5 * 2944 / 2880 - 4.25
MODELS = {
    "meta-llama/Llama-3.1-8B": Published(LLAMA_8B, 16.06),
    "meta-llama/Llama-3.1-70B": Published(LLAMA_70B, 141.11),
    "Qwen/Qwen3-30B-A3B": Published(QWEN3_30B, 61.06),
    # Its vision tower and its multi-token prediction head are not loaded.
    "Qwen/Qwen3.5-27B": Published(QWEN3_5_27B, 55.56, -0.921 - 0.849),
    # A scale of 16 bits for 32 weights, in place of one for a block of 128 by 128.
    "Qwen/Qwen3-32B-FP8": Published(QWEN3_32B | FP8, 34.32, gigabytes(31.206e9, 16 / 32)),
    # Two factors of 16 bits for 32 weights, in place of 16 and 4 bits for 128.
    "Qwen/Qwen3-32B-AWQ": Published(QWEN3_32B | AWQ, 19.33, gigabytes(31.206e9, 32 / 32 - 20 / 128)),
    # A scale for 16 takes 16 bits in place of 8. The vision tower of 0.57 billion weights is not loaded.
    "nvidia/Gemma-4-31B-IT-NVFP4": Published(
        GEMMA4_31B, 32.67, gigabytes(60 * 3 * 5376 * 21504, 0.5) - gigabytes(0.57e9, 16)
    ),
    # Likewise, and the experts' rows of 1,856 inputs are padded to 1,920.
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": Published(
        NEMOTRON_30B, 19, gigabytes(30.5e9, 0.5) + gigabytes(23 * 128 * 2688 * 64, 5), rounding=0.5
    ),
    "openai/gpt-oss-20b": Published(gpt_oss(24, 32), 13.76, gigabytes(24 * 32 * 3 * 2880**2, MXFP4_GROWTH)),
    # Its experts' biases alone take 0.08 GB more in float32.
    "openai/gpt-oss-120b": Published(
        gpt_oss(36, 128), 65.25, gigabytes(36 * 128 * 3 * 2880**2, MXFP4_GROWTH) + 0.08
    ),
}


def plan(config, folder, **given):
    (folder / "config.json").write_text(json.dumps(config))
    settings = EngineSettings(backend="triton", cache_dir=folder, **given)
    return ModelSpec.read(folder, settings), settings


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_fits_the_card_or_is_refused_before_its_download(name, tmp_path):
    model = MODELS[name]
    spec, settings = plan(model.config, tmp_path, max_num_batched_tokens=2048)
    footprint = placement.GPUFootprint.of(spec, settings)
    assert footprint.weights / 1e9 == pytest.approx(model.checkpoint + model.difference, abs=model.rounding)
    if model.config is LLAMA_70B:
        with pytest.raises(StartupError, match=r"needs 144\.0 GB before any KV.*--quantization int8"):
            preflight.check(tmp_path, settings, [CARD])
        return
    spec = spec.with_pool(placement.resolve_settings(spec, settings, [CARD]))
    assert 0.88 * CARD.total_bytes < footprint.total(spec.blocks) < 0.9 * CARD.total_bytes - 2**30
    assert spec.context_limit > 30_000


@pytest.mark.parametrize("given", [{"quantization": "int4"}, {"tensor_parallel_size": 2}])
def test_the_model_that_is_too_large_fits_in_four_bits_or_on_two_cards(tmp_path, given):
    _, settings = plan(LLAMA_70B, tmp_path, **given)
    assert preflight.check(tmp_path, settings, [CARD] * settings.local_ranks) == "triton"
