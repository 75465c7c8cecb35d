"""Qwen3: Llama with QK-norm, an RMSNorm on each head of q and k."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    bias, head_size = model.config.flag("attention_bias"), model.config.head_size
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        q = rope(rms_norm(q, layer["self_attn.q_norm"], head_size), layer)
        k = rope(rms_norm(k, layer["self_attn.k_norm"], head_size), layer)
        attended = attention(q, k, v, layer, window=layer.config.layer_window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)
