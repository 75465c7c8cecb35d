"""Phi-3, Phi-3.5 and Phi-4-mini: Mistral with its matrices stored fused."""

from baton_engine.models import llama, mistral
from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention, FeedForward


def layer(parts: Parts) -> Layer:
    size, wide = parts.size, parts.size.intermediate
    qkv = parts.weight(
        "self_attn.qkv_proj.weight", (size.heads + 2 * size.kv_heads) * size.head_size, size.hidden
    )
    gate_up = parts.weight("mlp.gate_up_proj.weight", 2 * wide, size.hidden)
    down = parts.weight("mlp.down_proj.weight", size.hidden, wide)
    mlp = FeedForward(gate_up.part(0, wide), gate_up.part(wide, 2 * wide), down)
    return llama.layer(parts, Attention(parts.index, mistral.window(parts)), qkv=qkv, mlp=mlp)


FAMILY = Family(
    layer, {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
)
