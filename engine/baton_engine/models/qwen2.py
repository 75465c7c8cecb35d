"""Qwen2 and Qwen2.5: biases on q, k and v, and an optional sliding window on the later layers."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=True)
        attended = attention(rope(q, layer), rope(k, layer), v, layer, window=layer.config.layer_window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)
