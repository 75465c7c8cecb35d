"""MiniMax-M2: MoE in every layer, and a QK-norm across all heads instead of within each."""

from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_kernels.ops import Node, Route


def forward(model: Module) -> Node:
    model["model.mtp"].ignore()  # the multi-token prediction heads
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        q = rope(rms_norm(q, layer["self_attn.q_norm"]), layer, partial=True)
        k = rope(rms_norm(k, layer["self_attn.k_norm"]), layer, partial=True)
        x = x + linear(attention(q, k, v, layer), layer["self_attn.o_proj"], x.width)
        moe = layer["mlp" if "mlp.gate.weight" in layer else "block_sparse_moe"]
        x = _add_experts(rms_norm(x, layer["post_attention_layernorm"]), moe, onto=x)
    return logits(x, model)


def _add_experts(x: Node, moe: Module, onto: Node) -> Node:
    count, width = moe.config.count("num_local_experts"), moe.config.count("intermediate_size")
    bias = moe.tensor("e_score_correction_bias", count)
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "sigmoid", selection_bias=bias)
    return experts(x, route, moe["experts"], width, names=("w1", "w3", "w2"), onto=onto)
