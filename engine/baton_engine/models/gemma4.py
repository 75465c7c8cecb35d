"""Gemma 4: sliding and full layers differ in head size, and the last layers may reuse earlier layers' KV.

The small models add per-layer embeddings, and one model has experts beside each MLP. The unified model has
neither, and embeds image patches without a vision tower.
"""

from math import sqrt

import numpy as np

from baton_config.settings import StartupError
from baton_engine.models import blocks
from baton_engine.models.blocks import activation, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_kernels.ops import Attention, CacheWrite, Embed, Glu, Node, Norm, RMSNorm, Route
from baton_kernels.weights import constant


def forward(model: Module) -> Node:
    config = model.config
    config.choice("use_bidirectional_attention", [None, "vision"])
    model["model.vision_embedder"].ignore()
    x = blocks.with_images(embed(model) * sqrt(config.count("hidden_size")), model)
    layer_inputs = _per_layer_inputs(x, model["model"]) if config.get("hidden_size_per_layer_input") else []
    last_kv: dict[str, CacheWrite] = {}
    for layer in model.layers():
        shares_kv = layer.index >= config.layers - config.get("num_kv_shared_layers", 0)
        attended = _attention(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], last_kv, shares_kv)
        x = x + rms_norm(attended, layer["post_attention_layernorm"])

        is_double_wide = shares_kv and config.flag("use_double_wide_mlp")
        width = config.count("intermediate_size") * (2 if is_double_wide else 1)
        mlp_out = mlp(rms_norm(x, layer["pre_feedforward_layernorm"]), layer["mlp"], width)
        if config.flag("enable_moe_block"):
            mlp_out = rms_norm(mlp_out, layer["post_feedforward_layernorm_1"]) + _experts(x, layer)
        x = x + rms_norm(mlp_out, layer["post_feedforward_layernorm"])

        if layer_inputs:
            extra = layer_inputs[layer.index]
            gated = Glu(linear(x, layer["per_layer_input_gate"], extra.width), extra, activation(config))
            mixed = linear(gated, layer["per_layer_projection"], x.width)
            x = x + rms_norm(mixed, layer["post_per_layer_input_norm"])
        x = x * layer.tensor("layer_scalar", 1)
    return blocks.softcap_logits(logits(x, model), config)


def _per_layer_inputs(x: Node, model: Module) -> list[Node]:
    config = model.config
    width, rows = config.count("hidden_size_per_layer_input"), config.count("vocab_size_per_layer_input")
    if rows < config.vocabulary:
        raise StartupError("The model's vocab_size_per_layer_input is less than its vocab_size.")
    looked_up = Embed(model["embed_tokens_per_layer"].weight(rows, config.layers * width)) * sqrt(width)
    projected = linear(x, model["per_layer_model_projection"], looked_up.width) * sqrt(1 / x.width)
    mixed = (rms_norm(projected, model["per_layer_projection_norm"], width) + looked_up) * sqrt(0.5)
    return blocks.split(mixed, *[width] * config.layers)


def _attention(x: Node, module: Module, last_kv: dict[str, CacheWrite], shares_kv: bool) -> Node:
    """Attend, and record in `last_kv` the latest KV of each layer type, which KV-sharing layers read."""
    config = module.config
    kind, bias, head_size = config.get("layer_type"), config.flag("attention_bias"), config.head_size
    if shares_kv:
        if kind not in last_kv:
            raise StartupError(f"The model's num_kv_shared_layers leaves no {kind} layer to share KV with.")
        for name in ("k_proj", "v_proj", "k_norm"):
            module[name].ignore()
        (q,) = project_qkv(x, module, bias=bias, only="q")
    else:
        keys_are_values = config.flag("attention_k_eq_v") and kind == "full_attention"
        q, *kv = project_qkv(x, module, bias=bias, only="qk" if keys_are_values else "qkv")
        k = rope(rms_norm(kv[0], module["k_norm"], head_size), module)
        unit_norm = RMSNorm(constant(np.ones(head_size, np.float32)), config.number("rms_norm_eps"))
        last_kv[kind] = CacheWrite(k, Norm(kv[-1], unit_norm), head_size)
    q = rope(rms_norm(q, module["q_norm"], head_size), module)
    is_bidirectional = config.flag("takes_images") and config.get("use_bidirectional_attention") == "vision"
    window = config.layer_window
    attended = Attention(q, last_kv[kind], 1.0, window, sees_whole_images=is_bidirectional and bool(window))
    return linear(attended, module["o_proj"], x.width, bias=bias)


def _experts(x: Node, layer: Module) -> Node:
    config, count = layer.config, layer.config.count("num_experts")
    scaled = Norm(x, RMSNorm(layer["router"].tensor("scale", x.width), config.number("rms_norm_eps")))
    scores = router(scaled * sqrt(1 / x.width), layer["router.proj"], count)
    scales = layer["router"].tensor("per_expert_scale", count)
    route = Route(scores, top_k(layer, count, "top_k_experts"), "softmax", scales=scales)
    normed = rms_norm(x, layer["pre_feedforward_layernorm_2"])
    mixed = experts(normed, route, layer["experts"], config.count("moe_intermediate_size"))
    return rms_norm(mixed, layer["post_feedforward_layernorm_2"])
