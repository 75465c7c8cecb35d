"""Llama, and the pieces of it that other families share."""

from baton_engine.models.decoder import Family, Layer, Parts
from baton_kernels.ops import Attention, FeedForward, Mixture, Weight, stack


def projections(parts: Parts, kind: str = "weight") -> Weight:
    """The weights or the biases of q, k and v, as one."""
    size = parts.size
    inputs = (size.hidden,) if kind == "weight" else ()
    heads = {"q": size.heads, "k": size.kv_heads, "v": size.kv_heads}
    return stack(
        *(parts.weight(f"self_attn.{p}_proj.{kind}", n * size.head_size, *inputs) for p, n in heads.items())
    )


def feed_forward(parts: Parts, gate: str, up: str, down: str) -> FeedForward:
    wide, narrow = parts.size.intermediate, parts.size.hidden
    return FeedForward(
        parts.weight(f"{gate}.weight", wide, narrow),
        parts.weight(f"{up}.weight", wide, narrow),
        parts.weight(f"{down}.weight", narrow, wide),
    )


def layer(
    parts: Parts,
    attention: Attention | None = None,
    *,
    qkv: Weight | None = None,
    mlp: FeedForward | Mixture | None = None,
) -> Layer:
    size, biased = parts.size, parts.config.get("attention_bias")
    return Layer(
        attention_norm=parts.norm("input_layernorm", size.hidden),
        qkv=qkv or projections(parts),
        qkv_bias=projections(parts, "bias") if biased else None,
        attention=attention or Attention(parts.index),
        out=parts.weight("self_attn.o_proj.weight", size.hidden, size.heads * size.head_size),
        out_bias=parts.weight("self_attn.o_proj.bias", size.hidden) if biased else None,
        mlp_norm=parts.norm("post_attention_layernorm", size.hidden),
        mlp=mlp or feed_forward(parts, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    )


FAMILY = Family(layer, {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048})
