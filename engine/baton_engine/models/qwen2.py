"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and a window on the later layers if asked."""

from dataclasses import replace

from baton_engine.models import llama, mistral
from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention


def window(parts: Parts) -> int | None:
    config = parts.config
    if kinds := config.get("layer_types"):
        slides = kinds[parts.index : parts.index + 1] == ["sliding_attention"]
    else:
        slides = parts.index >= config.get("max_window_layers", 28)
    return mistral.window(parts) if slides and config.get("use_sliding_window") else None


def layer(parts: Parts) -> Layer:
    plain = llama.layer(parts, Attention(parts.index, window(parts)))
    return replace(plain, qkv_bias=llama.projections(parts, "bias"))


FAMILY = Family(
    layer,
    {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    },
)
