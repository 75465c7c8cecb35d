"""Qwen3: Llama with a norm on each head of q and k."""

from baton_engine.models import llama, qwen2
from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention


def layer(parts: Parts) -> Layer:
    norms = (parts.norm(f"self_attn.{name}_norm", parts.size.head_size) for name in "qk")
    return llama.layer(parts, Attention(parts.index, qwen2.window(parts), *norms))


FAMILY = Family(layer, {**qwen2.FAMILY.defaults, "head_dim": 128})
