"""Llama, and the many models with its architecture, such as SmolLM2."""

from baton_engine.models import blocks
from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    bias, mlp_bias = model.config.flag("attention_bias"), model.config.flag("mlp_bias")
    x = blocks.with_images(embed(model), model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        attended = attention(rope(q, layer), rope(k, layer), v, layer)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"], bias=mlp_bias)
    return logits(x, model)
