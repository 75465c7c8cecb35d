"""GLM-4.5 to 4.7: a few dense layers, and then routed experts beside a shared one."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import routed_and_shared
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    config = model.config
    model["model.layers"][config.layers].ignore()  # the multi-token prediction head
    x = embed(model)
    for layer in model.layers():
        normed = rms_norm(x, layer["input_layernorm"])
        q, k, v = project_qkv(normed, layer["self_attn"], bias=config.flag("attention_bias"))
        if config.flag("use_qk_norm"):
            q = rms_norm(q, layer["self_attn.q_norm"], config.head_size)
            k = rms_norm(k, layer["self_attn.k_norm"], config.head_size)
        attended = attention(rope(q, layer, partial=True), rope(k, layer, partial=True), v, layer)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        block = mlp if layer.index < config.get("first_k_dense_replace", 0) else routed_and_shared
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)
