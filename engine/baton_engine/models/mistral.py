"""Mistral and Ministral 8B: a sliding window, on every layer unless the config lists their types."""

from baton_engine.models import blocks
from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    x = blocks.with_images(embed(model), model)
    for layer in model.layers():
        window = layer.config.layer_window if model.config.get("layer_types") else layer.config.window
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        attended = attention(rope(q, layer), rope(k, layer), v, layer, window=window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)
