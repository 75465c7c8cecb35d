"""MiniMax-M2: experts in every layer, and one norm across all heads of q, and of k."""

from baton_engine.models import llama
from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention, Mixture
from baton_wire.settings import StartupError


def layer(parts: Parts) -> Layer:
    size, block = parts.size, "block_sparse_moe"
    count, chosen = parts.config.count("num_local_experts"), parts.config.count("num_experts_per_tok")
    if chosen > count:
        raise StartupError(f"The model's config chooses {chosen} of only {count} experts.")
    experts = tuple(
        llama.feed_forward(parts, *(f"{block}.experts.{expert}.{name}" for name in ("w1", "w3", "w2")))
        for expert in range(count)
    )
    router = parts.weight(f"{block}.gate.weight", count, size.hidden)
    mixture = Mixture(router, parts.weight(f"{block}.e_score_correction_bias", count), experts, chosen)
    attention = Attention(
        parts.index,
        query_norm=parts.norm("self_attn.q_norm", size.heads * size.head_size),
        key_norm=parts.norm("self_attn.k_norm", size.kv_heads * size.head_size),
    )
    return llama.layer(parts, attention, mlp=mixture)


FAMILY = Family(
    layer,
    {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 196_608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5_000_000.0,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
)
