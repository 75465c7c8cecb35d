"""Ministral 3 and Devstral 2: Llama 4's attention temperature, which scales queries by their position."""

from baton_engine.checkpoint.config import Config
from baton_engine.models import blocks
from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import MulByPosition, Node


def forward(model: Module) -> Node:
    scaling = Config(model.config.get("rope_parameters"))
    x = blocks.with_images(embed(model), model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        q, k = rope(q, layer), rope(k, layer)
        if scaling.get("llama_4_scaling_beta"):
            period = scaling.count("original_max_position_embeddings")
            q = MulByPosition(q, scaling.number("llama_4_scaling_beta"), period)
        attended = attention(q, k, v, layer, window=layer.config.window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)
