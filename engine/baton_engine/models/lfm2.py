"""LFM2: short gated convolutions, and a few layers of attention."""

from collections.abc import Callable
from functools import partial

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope, split
from baton_engine.models.module import Module
from baton_engine.models.recurrent import conv
from baton_kernels.ops import Activation, Glu, Node


def forward(model: Module) -> Node:
    return decoder(model, partial(swiglu, width=_mlp_width(model.config)))


def decoder(model: Module, feed_forward: Callable[[Node, Module], Node]) -> Node:
    """Compute the logits of LFM2, whose dense and MoE models differ only in `feed_forward`."""
    model = model.with_config(rms_norm_eps=model.config.number("norm_eps"))
    x = embed(model)
    for layer in model.layers():
        normed = rms_norm(x, layer["operator_norm"])
        is_conv = layer.config.choice("layer_type", ["full_attention", "conv"]) == "conv"
        x = x + (short_conv(normed, layer["conv"]) if is_conv else _attention(normed, layer["self_attn"]))
        x = x + feed_forward(rms_norm(x, layer["ffn_norm"]), layer["feed_forward"])
    return logits(x, model, norm="embedding_norm")


def swiglu(x: Node, module: Module, width: int) -> Node:
    hidden = Glu(linear(x, module["w1"], width), linear(x, module["w3"], width), Activation("silu"))
    return linear(hidden, module["w2"], x.width)


def short_conv(x: Node, module: Module) -> Node:
    bias, multiply = module.config.flag("conv_bias"), Activation("identity")
    b, c, values = split(linear(x, module["in_proj"], 3 * x.width, bias=bias), x.width, x.width, x.width)
    mixed = conv(Glu(b, values, multiply), module["conv"], module.config.count("conv_L_cache"), bias=bias)
    return linear(Glu(c, mixed, multiply), module["out_proj"], x.width, bias=bias)


def _attention(x: Node, module: Module) -> Node:
    q, k, v = project_qkv(x, module)
    q = rope(rms_norm(q, module["q_layernorm"], module.config.head_size), module)
    k = rope(rms_norm(k, module["k_layernorm"], module.config.head_size), module)
    return linear(attention(q, k, v, module), module["out_proj"], x.width)


def _mlp_width(config: Config) -> int:
    width = config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    if config.get("block_ffn_dim_multiplier") is None:
        return 2 * width // 3
    unit = config.count("block_multiple_of")
    return -(-int(config.number("block_ffn_dim_multiplier") * (2 * width // 3)) // unit) * unit
