"""Gemma 3: a norm before and after each block, and sliding-window layers with their own rope."""

from functools import partial
from math import sqrt

from baton_engine.models import blocks
from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node

rms_norm = partial(blocks.rms_norm, shift=1.0)


def forward(model: Module) -> Node:
    config, bias = model.config, model.config.flag("attention_bias")
    config.choice("use_bidirectional_attention", [False])
    config.choice("attn_logit_softcapping", [None])
    scale = 1 / sqrt(config.number("query_pre_attn_scalar"))
    x = blocks.with_images(embed(model) * sqrt(config.count("hidden_size")), model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        q = rope(rms_norm(q, layer["self_attn.q_norm"], config.head_size), layer)
        k = rope(rms_norm(k, layer["self_attn.k_norm"], config.head_size), layer)
        window, has_images = layer.config.layer_window, config.flag("takes_images")
        attended = attention(q, k, v, layer, scale=scale, window=window, sees_whole_images=has_images)
        attended = linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = x + rms_norm(attended, layer["post_attention_layernorm"])
        mlp_out = mlp(rms_norm(x, layer["pre_feedforward_layernorm"]), layer["mlp"])
        x = x + rms_norm(mlp_out, layer["post_feedforward_layernorm"])
    return blocks.softcap_logits(logits(x, model, shift=1.0), config)
