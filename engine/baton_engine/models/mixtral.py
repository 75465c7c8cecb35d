"""Mixtral: experts in every layer."""

from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_kernels.ops import Node, Route


def forward(model: Module) -> Node:
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        attended = attention(rope(q, layer), rope(k, layer), v, layer, window=layer.config.window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        moe = layer["mlp" if "mlp.gate.weight" in layer else "block_sparse_moe"]
        x = _add_experts(rms_norm(x, layer["post_attention_layernorm"]), moe, onto=x)
    return logits(x, model)


def _add_experts(x: Node, moe: Module, onto: Node) -> Node:
    count, width = moe.config.count("num_local_experts"), moe.config.count("intermediate_size")
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "softmax")
    return experts(x, route, moe["experts"], width, names=("w1", "w3", "w2"), onto=onto)
