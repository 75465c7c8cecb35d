"""Granite 4: Mamba-2 and attention layers, each followed by a shared MLP and, in some models, by experts."""

from baton_engine.models import blocks
from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import granite_experts
from baton_engine.models.recurrent import mamba2
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    config, residual = model.config, model.config.number("residual_multiplier")
    mixers = {"full_attention": (_attention, "self_attn"), "linear_attention": (mamba2, "mamba")}
    x = embed(model) * config.number("embedding_multiplier")
    for layer in model.layers():
        mixer, name = mixers[layer.config.choice("layer_type", mixers)]
        x = x + residual * mixer(rms_norm(x, layer["input_layernorm"]), layer[name])
        normed = rms_norm(x, layer["post_attention_layernorm"])
        mlp_out = _shared_mlp(normed, layer["shared_mlp"])
        if config.get("num_local_experts"):
            mlp_out = granite_experts(normed, layer["block_sparse_moe"]) + mlp_out
        x = x + residual * mlp_out
    return logits(x, model) * (1 / config.number("logits_scaling"))


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    q, k, v = project_qkv(x, module, bias=bias)
    if config.choice("position_embedding_type", ["nope", "rope"]) == "rope":
        q, k = rope(q, module), rope(k, module)
    attended = attention(q, k, v, module, scale=config.number("attention_multiplier"))
    return linear(attended, module["o_proj"], x.width, bias=bias)


def _shared_mlp(x: Node, module: Module) -> Node:
    width = module.config.count("shared_intermediate_size")
    if "gate_proj.weight" in module:  # as in a GGUF file
        return linear(blocks.glu(x, module, width), module["output_linear"], x.width)
    return linear(blocks.fused_glu(x, module["input_linear"], width), module["output_linear"], x.width)
