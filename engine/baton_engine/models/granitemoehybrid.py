"""Granite 4: Mamba-2 and attention layers, each followed by a shared MLP and perhaps by experts."""

from baton_engine.models.blocks import (
    activation,
    attention,
    embed,
    linear,
    logits,
    project_qkv,
    rms_norm,
    rope,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import granite_experts
from baton_engine.models.recurrent import Mamba2
from baton_kernels.ops import Glu, Linear, Node, Projection


def forward(model: Module) -> Node:
    config, residual = model.config, model.config.number("residual_multiplier")
    x = embed(model) * config.number("embedding_multiplier")
    for layer in model.layers():
        recurrent = (
            layer.config.choice("layer_type", ["full_attention", "linear_attention"]) != "full_attention"
        )
        normed = rms_norm(x, layer["input_layernorm"])
        x = x + residual * (
            _mamba(normed, layer["mamba"]) if recurrent else _attention(normed, layer["self_attn"])
        )
        normed = rms_norm(x, layer["post_attention_layernorm"])
        fed = _shared_mlp(normed, layer["shared_mlp"])
        if config.get("num_local_experts"):
            fed = granite_experts(normed, layer["block_sparse_moe"]) + fed
        x = x + residual * fed
    return logits(x, model) * (1 / config.number("logits_scaling"))


def _mamba(x: Node, module: Module) -> Node:
    config = module.config
    config.choice("hidden_act", ["silu"])
    return Mamba2(
        heads=config.count("mamba_n_heads"),
        head_size=config.count("mamba_d_head"),
        groups=config.count("mamba_n_groups"),
        state_size=config.count("mamba_d_state"),
        taps=config.count("mamba_d_conv"),
        conv_bias=config.flag("mamba_conv_bias"),
        bias=config.flag("mamba_proj_bias"),
    )(x, module)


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
        halves = [module[name].weight(width, x.width) for name in ("gate_proj", "up_proj")]
    else:
        both = module["input_linear"].weight(2 * width, x.width)
        halves = [both[:width], both[width:]]
    gate, up = (Linear(x, Projection(half)) for half in halves)
    return linear(Glu(gate, up, activation(module.config)), module["output_linear"], x.width)
