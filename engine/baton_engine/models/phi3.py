"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: q, k and v are stored as one matrix, and so are gate and up."""

from baton_engine.models.blocks import attention, embed, fused_glu, linear, logits, rms_norm, rope, split
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    qkv_widths, width = model.config.qkv_widths.values(), model.config.count("intermediate_size")
    x = embed(model)
    for layer in model.layers():
        qkv = linear(rms_norm(x, layer["input_layernorm"]), layer["self_attn.qkv_proj"], sum(qkv_widths))
        q, k, v = split(qkv, *qkv_widths)
        q, k = rope(q, layer, partial=True), rope(k, layer, partial=True)
        attended = attention(q, k, v, layer, window=layer.config.window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        hidden = fused_glu(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp.gate_up_proj"], width)
        x = x + linear(hidden, layer["mlp.down_proj"], x.width)
    return logits(x, model)
