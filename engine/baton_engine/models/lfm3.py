"""LFM3: LFM2's short convolutions, with gated sliding and full attention, and a norm after each block too."""

import numpy as np

from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope
from baton_engine.models.lfm2 import short_conv, swiglu
from baton_engine.models.module import Module
from baton_engine.models.moe import router
from baton_kernels.ops import Activation, Glu, Linear, Node, Projection
from baton_kernels.weights import constant


def forward(model: Module) -> Node:
    model = model.with_config(rms_norm_eps=model.config.number("norm_eps"))
    x, width = embed(model), model.config.count("intermediate_size")
    for layer in model.layers():
        normed = rms_norm(x, layer["operator_norm"])
        is_conv = layer.config.choice("layer_type", ["full_attention", "sliding_attention", "conv"]) == "conv"
        mixed = short_conv(normed, layer["conv"]) if is_conv else _attention(normed, layer["self_attn"])
        x = x + _post_norm(mixed, layer["post_operator_norm"])
        mlp_out = swiglu(rms_norm(x, layer["ffn_norm"]), layer["feed_forward"], width)
        x = x + _post_norm(mlp_out, layer["post_ffn_norm"])
    return logits(x, model, norm="embedding_norm")


def _post_norm(x: Node, module: Module) -> Node:
    return rms_norm(x, module) if module.config.flag("use_sandwich_norm") else x


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    q, k, v = project_qkv(x, module, bias=bias)
    q = _rope(rms_norm(q, module["q_norm"], config.head_size), module)
    k = _rope(rms_norm(k, module["k_norm"], config.head_size), module)
    attended = attention(q, k, v, module, window=config.layer_window)
    if config.flag("use_attention_gate"):
        name = (
            "g_proj" if "g_proj.weight" in module else "gate_proj"
        )  # transformers' name, or the published one
        gates = router(x, module[name], config.heads)
        attended = Glu(_repeat_each(gates, config.head_size), attended, Activation("sigmoid"))
    return linear(attended, module["o_proj"], x.width, bias=bias)


def _rope(x: Node, module: Module) -> Node:
    """Apply rope. What Liquid's checkpoints and code call `default`, transformers calls `proportional`."""
    given = module.config.get("rope_parameters", {})
    if given.get("rope_type", "default") == "default":
        module = module.with_config(rope_parameters=given | {"rope_type": "proportional"})
    return rope(x, module)


def _repeat_each(x: Node, times: int) -> Node:
    """Repeat each column, like `repeat_interleave`. A float32 matrix of ones and zeros does so exactly."""
    ones = np.eye(x.width, dtype=np.float32).repeat(times, axis=0)
    return Linear(x, Projection(constant(ones).encoded("float32")))
