"""Gemma 4: Gemma's own layers as a ViT for images of any shape, average pooling, and a projection.

Positions are both learnt and rotary. The small models clip what enters and leaves each projection, and the
large ones standardize the pooled values. The ids are a patch's column, its row, and a zero.
"""

from math import sqrt

import numpy as np

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import head_rows, linear, projection, rms_norm
from baton_engine.models.encoders.blocks import activation
from baton_engine.models.module import Module
from baton_engine.vision import blocks
from baton_engine.vision.patches import Pixels, PixelScale, cut
from baton_kernels import ops
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Activation, Embed, Glu, Node, Pool, Projection, RMSNorm
from baton_kernels.weights import constant
from baton_wire.images import CHANNELS, ImageError


def forward(model: Module) -> Node:
    tower = blocks.vision_module(model, "vision_tower")
    config = tower.config
    x = _embed(tower["patch_embedder"])
    for layer in tower.layers("encoder.layers"):
        attended = _attention(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        x = x + rms_norm(attended, layer["post_attention_layernorm"])
        mlp_out = _mlp(rms_norm(x, layer["pre_feedforward_layernorm"]), layer["mlp"])
        x = x + rms_norm(mlp_out, layer["post_feedforward_layernorm"])

    pooled = config.count("pooling_kernel_size") ** 2
    x = Pool(x, "mean", pooled) * sqrt(x.width)
    if config.flag("standardize"):
        bias, scale = (_in_every_row(tower, name, pooled) for name in ("std_bias", "std_scale"))
        x = Glu(scale, x + bias * -1.0, Activation("identity"))
    outputs = blocks.text_config(model.config).count("hidden_size")
    return linear(_unit_norm(x, config, x.width), model["embed_vision.embedding_projection"], outputs)


def _embed(module: Module) -> Node:
    width, size, positions = map(
        module.config.count, ("hidden_size", "patch_size", "position_embedding_size")
    )
    by_column, by_row = module.stack("position_embedding_table", 2, positions, width)
    pixels = ops.HiddenStates(CHANNELS * size**2)
    return Embed(by_column, 0) + Embed(by_row, 1) + linear(pixels, module["input_proj"], width)


def _attention(x: Node, module: Module) -> Node:
    config = module.config
    q, k = (_rotated(x, module, name) for name in "qk")
    v = _unit_norm(_linear(x, module["v_proj"], k.width), config, config.head_size)
    return _linear(ops.SelfAttention(q, k, v, config.head_size, 1.0), module["o_proj"], x.width)


def _rotated(x: Node, module: Module, name: str) -> Node:
    """Compute the queries or the keys.

    Gemma turns each half of a head as a head of its own, which pairs the first quarter with the second.
    `Rope` pairs it with the third, so the middle quarters swap places. That changes no dot product.
    """
    config, size = module.config, module.config.head_size
    frequencies = blocks.frequencies(config, size)[::2]
    quarters = [slice(at * size // 4, (at + 1) * size // 4) for at in (0, 2, 1, 3)]
    stored = projection(module[f"{name}_proj.linear"], config.qkv_widths[name], x.width)
    x = _clipped(x, module[f"{name}_proj"], head_rows(stored, len(stored.weight) // size, *quarters))
    scales = head_rows(Projection(module[f"{name}_norm"].weight(size)), 1, *quarters).weight
    x = ops.Norm(x, RMSNorm(scales, config.number("rms_norm_eps")))
    return ops.Rope(x, blocks.axial_rope(frequencies, frequencies), size)


def _mlp(x: Node, module: Module) -> Node:
    hidden = module.config.count("intermediate_size")
    gate, up = (_linear(x, module[name], hidden) for name in ("gate_proj", "up_proj"))
    gated = Glu(gate, up, activation(module.config, "hidden_activation"))
    return _linear(gated, module["down_proj"], x.width)


def _linear(x: Node, module: Module, outputs: int) -> Node:
    return _clipped(x, module, projection(module["linear"], outputs, x.width))


def _clipped(x: Node, module: Module, weights: Projection) -> Node:
    """Apply a projection, within the bounds that `module` has for its inputs and outputs."""
    if not module.config.flag("use_clipped_linears"):
        return ops.Linear(x, weights)

    def bounds(side: str) -> list[float]:
        return [module.tensor(f"{side}_{end}", 1).read().item() for end in ("min", "max")]

    return ops.Clamp(ops.Linear(ops.Clamp(x, *bounds("input")), weights), *bounds("output"))


def _unit_norm(x: Node, config: Config, size: int) -> Node:
    return ops.Norm(x, RMSNorm(constant(np.ones(size, np.float32)), config.number("rms_norm_eps")))


def _in_every_row(tower: Module, name: str, pooled: int) -> Node:
    """Repeat a stored vector in every pooled row, by looking it up in a table of one entry."""
    width = tower.config.count("hidden_size")
    table = blocks.reshaped(tower.tensor(name, width), 1, width).encoded("float32")
    return Pool(Embed(table, 2), "first", pooled)


def inputs(pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
    config = blocks.vision_config(config)
    size = config.count("patch_size")
    if (side := max(pixels.shape[:2])) > (longest := size * config.count("position_embedding_size")):
        raise ImageError(
            f"The image has a side of {side:,} pixels, but this model has positions for {longest:,}. "
            "Make it smaller."
        )
    # The processor leaves values from 0 to 1, which the model stretches from -1 to 1.
    scale = PixelScale(
        tuple(2 * each for each in scale.factors), tuple(2 * each - 1 for each in scale.offsets)
    )
    patches = cut(pixels, scale, size, config.count("pooling_kernel_size"), channels_last=True)
    return patches.inputs(patches.x, patches.y, np.zeros_like(patches.x))
