"""GLM-4.5 to 4.7: a few dense layers, and then routed experts beside a shared one."""

from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_kernels.ops import Node, Route


def forward(model: Module) -> Node:
    config = model.config
    model["model.layers"][config.layers].ignore()  # the head that predicts a further token
    config.choice("topk_group", [config.get("n_group", 1)])  # so that no group of experts is ruled out
    x = embed(model)
    for layer in model.layers():
        normed = rms_norm(x, layer["input_layernorm"])
        q, k, v = project_qkv(normed, layer["self_attn"], bias=config.flag("attention_bias"))
        if config.flag("use_qk_norm"):
            q = rms_norm(q, layer["self_attn.q_norm"], config.head_size)
            k = rms_norm(k, layer["self_attn.k_norm"], config.head_size)
        attended = attention(rope(q, layer, partial=True), rope(k, layer, partial=True), v, layer)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width)
        block = mlp if layer.index < config.get("first_k_dense_replace", 0) else _experts
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)


def _experts(x: Node, moe: Module) -> Node:
    config = moe.config
    count, width = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    bias = moe["gate"].tensor("e_score_correction_bias", count)
    route = Route(
        router(x, moe["gate"], count), top_k(moe, count), "sigmoid", config.flag("norm_topk_prob"), bias
    )
    routed = experts(x, route, moe["experts"], width) * config.number("routed_scaling_factor")
    return routed + mlp(x, moe["shared_experts"], width * config.count("n_shared_experts"))
