"""Qwen3.5, dense or MoE: Gated DeltaNet layers, with a gated attention layer after every few."""

from functools import partial
from math import sqrt

import numpy as np

from baton_engine.models import blocks
from baton_engine.models.blocks import (
    attention,
    embed,
    head_rows,
    linear,
    logits,
    mlp,
    project,
    projection,
    rope,
    split,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_engine.models.recurrent import checked_key_heads, conv, decay_rates
from baton_kernels.ops import Activation, Glu, Node, Norm, RMSNorm, Route, Scan
from baton_kernels.weights import constant

rms_norm = partial(blocks.rms_norm, shift=1.0)


def forward(model: Module) -> Node:
    block = _experts if model.config.get("model_type") == "qwen3_5_moe_text" else mlp
    model["model.layers"][model.config.layers].ignore()  # GGUF keeps the multi-token prediction head here
    mixers = {"full_attention": (_attention, "self_attn"), "linear_attention": (_delta_net, "linear_attn")}
    x = embed(model)
    for layer in model.layers():
        mixer, name = mixers[layer.config.choice("layer_type", mixers)]
        x = x + mixer(rms_norm(x, layer["input_layernorm"]), layer[name])
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model, shift=1.0)


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    size, keys = config.head_size, config.kv_heads * config.head_size
    # In each head, the query's rows are followed by its output gate's.
    both = projection(module["q_proj"], 2 * config.heads * size, x.width, bias=bias)
    q, gate, k, v = project(
        x,
        *(head_rows(both, config.heads, rows) for rows in (slice(size), slice(size, None))),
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
    keys = checked_key_heads(heads, config.count("linear_num_key_heads")) * key_size
    values = heads * config.count("linear_value_head_dim")
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    qkv, z, beta, dt = project(
        x, *(projection(module[f"in_proj_{name}"], width, x.width) for name, width in widths.items())
    )
    q, k, v = split(
        conv(qkv, module["conv1d"], config.count("linear_conv_kernel_dim"), silu=True), keys, keys, values
    )
    q, k = _l2_norm(q, key_size, 1 / sqrt(key_size)), _l2_norm(k, key_size, 1)
    dt_bias, tiled = module.tensor("dt_bias", heads), config.flag("tiled_value_heads")  # set for GGUF
    y = Scan(v, q, k, key_size, dt, dt_bias, decay_rates(module, heads), beta, tiled=tiled)
    gated = Glu(z, blocks.rms_norm(y, module["norm"], values // heads), Activation("silu"))
    return linear(gated, module["out_proj"], x.width)


def _l2_norm(x: Node, size: int, length: float) -> Node:
    """Scale each head to this L2 length, expressed as an RMSNorm."""
    return Norm(x, RMSNorm(constant(np.full(size, length / sqrt(size), np.float32)), 1e-6 / size))


def _experts(x: Node, moe: Module) -> Node:
    config, count = moe.config, moe.config.count("num_experts")
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "softmax")
    shared = mlp(x, moe["shared_expert"], config.count("shared_expert_intermediate_size"))
    shared = Glu(router(x, moe["shared_expert_gate"], 1), shared, Activation("sigmoid"))
    return experts(x, route, moe["experts"], config.count("moe_intermediate_size"), onto=shared)
