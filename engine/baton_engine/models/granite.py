"""Granite 3, dense or MoE: Llama with multipliers on the embedding, attention, residuals and logits."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import granite_experts
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    config, bias = model.config, model.config.flag("attention_bias")
    scale, residual = config.number("attention_multiplier"), config.number("residual_multiplier")
    x = embed(model) * config.number("embedding_multiplier")
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        attended = attention(rope(q, layer), rope(k, layer), v, layer, scale=scale)
        x = x + residual * linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        normed = rms_norm(x, layer["post_attention_layernorm"])
        if config.get("model_type") == "granitemoe":
            x = x + residual * granite_experts(normed, layer["block_sparse_moe"])
        else:
            x = x + residual * mlp(normed, layer["mlp"], bias=config.flag("mlp_bias"))
    return logits(x, model) * (1 / config.number("logits_scaling"))
