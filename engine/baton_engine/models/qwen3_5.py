"""Qwen3.5, dense or MoE: Gated DeltaNet layers, with a gated attention layer after every few."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import NamedTuple

import numpy as np

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.models import blocks, rope
from baton_engine.models.blocks import (
    attention,
    embed,
    head_rows,
    linear,
    logits,
    mlp,
    project,
    projection,
    split,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_engine.models.recurrent import checked_key_heads, conv, decay_rates
from baton_kernels.ops import Activation, Glu, Node, Norm, Projection, RMSNorm, Rope, Route, Scan
from baton_kernels.step import ROPE_AXES
from baton_kernels.weights import constant

rms_norm = partial(blocks.rms_norm, shift=1.0)


class DeltaNetInputs(NamedTuple):
    """The input projections of a Gated DeltaNet layer."""

    qkv: Projection
    z: Projection  # the output gate
    b: Projection  # each head's beta
    a: Projection  # each head's time step


def forward(model: Module) -> Node:
    block = sparse_mlp if model.config.get("model_type") == "qwen3_5_moe_text" else mlp
    return decoder(model, _separate_inputs, block)


def decoder(
    model: Module,
    inputs: Callable[[Module], DeltaNetInputs],
    feed_forward: Callable[[Node, Module], Node],
) -> Node:
    """Compute the logits of Qwen3.5 or Qwen3-Next, which differ only in the two functions."""
    model["model.layers"][model.config.layers].ignore()  # GGUF keeps the multi-token prediction head here
    x = blocks.with_images(embed(model), model)
    for layer in model.layers():
        normed = rms_norm(x, layer["input_layernorm"])
        if layer.config.choice("layer_type", ["full_attention", "linear_attention"]) == "full_attention":
            x = x + _attention(normed, layer["self_attn"])
        else:
            x = x + _delta_net(normed, layer["linear_attn"], inputs(layer["linear_attn"]))
        x = x + feed_forward(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model, shift=1.0)


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    size, keys = config.head_size, config.kv_heads * config.head_size
    # In each head, the query's rows are followed by its output gate's.
    both = projection(module["q_proj"], 2 * config.heads * size, x.width, bias=bias)
    q, gate, k, v = project(
        x,
        *(head_rows(both, config.heads, rows) for rows in (slice(size), slice(size, None))),
        *(projection(module[name], keys, x.width, bias=bias) for name in ("k_proj", "v_proj")),
    )
    q = _mrope(rms_norm(q, module["q_norm"], size), module)
    k = _mrope(rms_norm(k, module["k_norm"], size), module)
    gated = Glu(gate, attention(q, k, v, module), Activation("sigmoid"))
    return linear(gated, module["o_proj"], x.width, bias=bias)


def _mrope(x: Node, module: Module) -> Node:
    """Apply M-RoPE, whose pairs take turns among time, height and width. For text, those three are equal."""
    config = module.config
    table = rope.table(config, partial=True)
    if config.flag("takes_images"):
        given = Config(config.get("rope_parameters"))
        given.choice("mrope_interleaved", [True])
        sections = given.get("mrope_section", [11, 11, 10])
        if not (isinstance(sections, list) and [type(each) for each in sections] == [int] * ROPE_AXES):
            raise StartupError(f"The model's mrope_section must be three whole numbers, not {sections!r}.")
        turns = (divmod(pair, ROPE_AXES) for pair in range(table.pairs))
        table = replace(table, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))
    return Rope(x, table, config.head_size)


def delta_net_widths(config: Config) -> tuple[int, int, int]:
    """Return the width of a Gated DeltaNet layer's keys, that of its values, and its value heads."""
    heads = config.count("linear_num_value_heads")
    key_heads = checked_key_heads(heads, config.count("linear_num_key_heads"))
    return (
        key_heads * config.count("linear_key_head_dim"),
        heads * config.count("linear_value_head_dim"),
        heads,
    )


def in_projection(module: Module, name: str, outputs: int) -> Projection:
    return projection(module[f"in_proj_{name}"], outputs, module.config.count("hidden_size"))


def _separate_inputs(module: Module) -> DeltaNetInputs:
    keys, values, heads = delta_net_widths(module.config)
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    return DeltaNetInputs(*(in_projection(module, name, width) for name, width in widths.items()))


def _delta_net(x: Node, module: Module, inputs: DeltaNetInputs) -> Node:
    config, key_size = module.config, module.config.count("linear_key_head_dim")
    config.choice("hidden_act", ["silu"])
    keys, values, heads = delta_net_widths(config)
    qkv, z, beta, dt = project(x, *inputs)
    q, k, v = split(
        conv(qkv, module["conv1d"], config.count("linear_conv_kernel_dim"), silu=True), keys, keys, values
    )
    q, k = _l2_norm(q, key_size, 1 / sqrt(key_size)), _l2_norm(k, key_size, 1)
    dt_bias, tiled = module.tensor("dt_bias", heads), config.flag("tiled_value_heads")  # set for GGUF
    y = Scan(v, q, k, key_size, dt, dt_bias, decay_rates(module, heads), beta, tiled=tiled)
    gated = Glu(z, blocks.rms_norm(y, module["norm"], values // heads), Activation("silu"))
    return linear(gated, module["out_proj"], x.width)


def _l2_norm(x: Node, size: int, length: float) -> Node:
    """Scale each head to this L2 length, expressed as an RMSNorm."""
    return Norm(x, RMSNorm(constant(np.full(size, length / sqrt(size), np.float32)), 1e-6 / size))


def sparse_mlp(x: Node, moe: Module, *, normalize: bool = True) -> Node:
    """Apply the routed experts, and a shared expert that has a gate of its own."""
    config, count = moe.config, moe.config.count("num_experts")
    route = Route(router(x, moe["gate"], count), top_k(moe, count), "softmax", normalize)
    shared = mlp(x, moe["shared_expert"], config.count("shared_expert_intermediate_size"))
    shared = Glu(router(x, moe["shared_expert_gate"], 1), shared, Activation("sigmoid"))
    return experts(x, route, moe["experts"], config.count("moe_intermediate_size"), onto=shared)
