"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: q, k and v are stored as one matrix, and so are gate and up."""

from baton_engine.models.blocks import (
    activation,
    attention,
    embed,
    linear,
    logits,
    qkv_widths,
    rms_norm,
    rope,
    split,
)
from baton_engine.models.module import Module
from baton_kernels.ops import Glu, Linear, Node, Projection


def forward(model: Module) -> Node:
    widths = qkv_widths(model.config).values()
    x = embed(model)
    for layer in model.layers():
        qkv = linear(rms_norm(x, layer["input_layernorm"]), layer["self_attn.qkv_proj"], sum(widths))
        q, k, v = split(qkv, *widths)
        q, k = rope(q, layer, partial=True), rope(k, layer, partial=True)
        attended = attention(q, k, v, layer, window=layer.config.window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        x = x + _mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)


def _mlp(x: Node, mlp: Module) -> Node:
    width = mlp.config.count("intermediate_size")
    both = mlp["gate_up_proj"].weight(2 * width, x.width)
    gate, up = Linear(x, Projection(both[:width])), Linear(x, Projection(both[width:]))
    return linear(Glu(gate, up, activation(mlp.config)), mlp["down_proj"], x.width)
