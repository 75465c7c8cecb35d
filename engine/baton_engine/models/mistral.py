"""Mistral: Llama with a sliding window."""

from baton_engine.models import llama
from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention


def window(parts: Parts) -> int | None:
    return parts.config.count("sliding_window") if parts.config.get("sliding_window") else None


def layer(parts: Parts) -> Layer:
    return llama.layer(parts, Attention(parts.index, window(parts)))


FAMILY = Family(
    layer,
    {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
)
