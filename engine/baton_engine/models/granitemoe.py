"""Granite 3 with experts. The embedding, the scores, each block's output and the logits have a multiplier."""

from baton_engine.models.blocks import (
    activation,
    attention,
    embed,
    linear,
    logits,
    project_qkv,
    rms_norm,
    rope,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, stacked, top_k
from baton_kernels.ops import Experts, Node, Route


def forward(model: Module) -> Node:
    config, bias = model.config, model.config.flag("attention_bias")
    scale, residual = config.number("attention_multiplier"), config.number("residual_multiplier")
    x = embed(model) * config.number("embedding_multiplier")
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        attended = attention(rope(q, layer), rope(k, layer), v, layer, scale=scale)
        x = x + residual * linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = x + residual * _experts(rms_norm(x, layer["post_attention_layernorm"]), layer["block_sparse_moe"])
    return logits(x, model) * (1 / config.number("logits_scaling"))


def _experts(x: Node, moe: Module) -> Node:
    count, width = moe.config.count("num_local_experts"), moe.config.count("intermediate_size")
    scores = router(x, moe["router.layer" if "router.layer.weight" in moe else "router"], count)
    route = Route(scores, top_k(moe, count), "softmax")
    if "input_linear.weight" not in moe:
        return experts(x, route, moe["experts"], width)
    gate_up = moe["input_linear"].stack("weight", count, 2 * width, x.width)
    down = moe["output_linear"].stack("weight", count, x.width, width)
    return Experts(x, route, stacked(gate_up, down), activation(moe.config))
