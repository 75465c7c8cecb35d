"""Qwen3.5, dense or with experts: gated delta-rule layers, and a gated attention layer after every few."""

from functools import partial
from math import sqrt

import numpy as np

from baton_engine.models import blocks
from baton_engine.models.blocks import (
    attention,
    embed,
    linear,
    logits,
    mlp,
    of_heads,
    project,
    projection,
    rope,
    split,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_engine.models.recurrent import conv, rates, shared_heads
from baton_kernels.ops import Activation, Glu, Node, Norm, RMSNorm, Route, Scan
from baton_kernels.weights import constant

rms_norm = partial(blocks.rms_norm, shift=1.0)


def forward(model: Module) -> Node:
    block = _experts if model.config.get("model_type") == "qwen3_5_moe_text" else mlp
    model["model.layers"][model.config.layers].ignore()  # in GGUF, the head that predicts a further token
    x = embed(model)
    for layer in model.layers():
        recurrent = (
            layer.config.choice("layer_type", ["full_attention", "linear_attention"]) != "full_attention"
        )
        normed = rms_norm(x, layer["input_layernorm"])
        x = x + (
            _delta_net(normed, layer["linear_attn"]) if recurrent else _attention(normed, layer["self_attn"])
        )
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model, shift=1.0)


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    size, keys = config.head_size, config.kv_heads * config.head_size
    both = projection(
        module["q_proj"], 2 * config.heads * size, x.width, bias=bias
    )  # each query, then its gate
    q, gate, k, v = project(
        x,
        *(of_heads(both, config.heads, rows) for rows in (slice(size), slice(size, None))),
        *(projection(module[name], keys, x.width, bias=bias) for name in ("k_proj", "v_proj")),
    )
    q = rope(rms_norm(q, module["q_norm"], size), module, partial=True)
    k = rope(rms_norm(k, module["k_norm"], size), module, partial=True)
    gated = Glu(gate, attention(q, k, v, module), Activation("sigmoid"))
    return linear(gated, module["o_proj"], x.width, bias=bias)


def _delta_net(x: Node, module: Module) -> Node:
    config = module.config
    config.choice("hidden_act", ["silu"])
    heads, key_size = config.count("linear_num_value_heads"), config.count("linear_key_head_dim")
    keys = shared_heads(heads, config.count("linear_num_key_heads")) * key_size
    values = heads * config.count("linear_value_head_dim")
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    qkv, z, beta, dt = project(
        x, *(projection(module[f"in_proj_{name}"], width, x.width) for name, width in widths.items())
    )
    q, k, v = split(
        conv(qkv, module["conv1d"], config.count("linear_conv_kernel_dim"), silu=True), keys, keys, values
    )
    q, k = _of_length(q, key_size, 1 / sqrt(key_size)), _of_length(k, key_size, 1)
    dt_bias, tiled = module.tensor("dt_bias", heads), config.flag("tiled_value_heads")  # as GGUF orders them
    y = Scan(v, q, k, key_size, dt, dt_bias, rates(module, heads), beta, tiled=tiled)
    gated = Glu(z, blocks.rms_norm(y, module["norm"], values // heads), Activation("silu"))
    return linear(gated, module["out_proj"], x.width)


def _of_length(x: Node, size: int, length: float) -> Node:
    """The L2 norm of each head, as an RMSNorm."""
    return Norm(x, RMSNorm(constant(np.full(size, length / sqrt(size), np.float32)), 1e-6 / size))


def _experts(x: Node, moe: Module) -> Node:
    config, count = moe.config, moe.config.count("num_experts")
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "softmax")
    shared = mlp(x, moe["shared_expert"], config.count("shared_expert_intermediate_size"))
    shared = Glu(router(x, moe["shared_expert_gate"], 1), shared, Activation("sigmoid"))
    return experts(x, route, moe["experts"], config.count("moe_intermediate_size"), onto=shared)
