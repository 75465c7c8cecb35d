"""Qwen3's MoE models, including Qwen3-Coder."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, is_qwen_sparse, router, top_k
from baton_kernels.ops import Node, Route


def forward(model: Module) -> Node:
    config = model.config
    bias = config.flag("attention_bias")
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        q = rope(rms_norm(q, layer["self_attn.q_norm"], config.head_size), layer)
        k = rope(rms_norm(k, layer["self_attn.k_norm"], config.head_size), layer)
        attended = attention(q, k, v, layer, window=config.window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        normed = rms_norm(x, layer["post_attention_layernorm"])
        if is_qwen_sparse(layer):
            x = _add_experts(normed, layer["mlp"], onto=x)
        else:
            x = x + mlp(normed, layer["mlp"])
    return logits(x, model)


def _add_experts(x: Node, moe: Module, onto: Node) -> Node:
    config = moe.config
    count = config.count("num_local_experts", config.get("num_experts"))
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "softmax", config.flag("norm_topk_prob"))
    return experts(x, route, moe["experts"], config.count("moe_intermediate_size"), onto=onto)
