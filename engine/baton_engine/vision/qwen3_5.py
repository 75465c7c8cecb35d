"""Qwen3.5: a ViT for images of any shape, with interpolated positions and 2D RoPE, and an MLP that merges.

The ids are a patch's row and column, and then the four nearest entries of the table of positions. Their
bilinear weights follow the patch's pixels in its hidden state.
"""

from itertools import product
from math import isqrt

import numpy as np

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import layer_norm, linear, split
from baton_engine.models.encoders.blocks import activation
from baton_engine.models.module import Module
from baton_engine.vision import blocks
from baton_engine.vision.patches import Pixels, PixelScale, cut
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Activate, Activation, Concat, Embed, Glu, HiddenStates, Linear, Node, Pool
from baton_kernels.step import Ints
from baton_kernels.weights import Floats
from baton_wire.images import CHANNELS

_EPS = 1e-6
_CORNERS = 4


def forward(model: Module) -> Node:
    tower = blocks.vision_module(model, "visual")
    config = tower.config
    config.choice("out_hidden_size", [blocks.text_config(model.config).count("hidden_size")])
    x = _embed(tower)
    for layer in tower.layers("blocks"):
        x = x + _attention(layer_norm(x, layer["norm1"], _EPS), layer["attn"])
        normed, hidden = layer_norm(x, layer["norm2"], _EPS), config.count("intermediate_size")
        x = x + _mlp(normed, layer["mlp"], hidden, activation(config, "hidden_act"), x.width)
    x = Pool(layer_norm(x, tower["merger.norm"], _EPS), "concat", config.count("spatial_merge_size") ** 2)
    return _mlp(x, tower["merger"], x.width, Activation("gelu"), config.count("out_hidden_size"))


def _embed(tower: Module) -> Node:
    config = tower.config
    config.choice("in_channels", [CHANNELS])
    width, size, frames = map(config.count, ("hidden_size", "patch_size", "temporal_patch_size"))
    area = CHANNELS * size**2
    pixels, *shares = split(HiddenStates(area + _CORNERS), area, *[1] * _CORNERS)

    table = tower["pos_embed"].weight(config.count("num_position_embeddings"), width)
    corners: list[Node] = [
        Glu(share, Embed(table, 2 + at), Activation("identity")) for at, share in enumerate(shares)
    ]
    video = pixels  # the convolution is a video's, and a still image is the same in every frame
    for _ in range(1, frames):
        video = Concat(video, pixels, CHANNELS)
    embed = blocks.convolution(tower["patch_embed.proj"], width, CHANNELS, frames, size, size, bias=True)
    return sum(corners, Linear(video, embed))


def _attention(x: Node, module: Module) -> Node:
    head_size = blocks.even_head_size(module.config, "num_heads")
    frequencies = blocks.frequencies(module.config, head_size)[::2]
    table = blocks.axial_rope(frequencies, frequencies)
    q, k, v = split(linear(x, module["qkv"], 3 * x.width, bias=True), *[x.width] * 3)
    return linear(blocks.rotary_attention(q, k, v, table), module["proj"], x.width, bias=True)


def _mlp(x: Node, module: Module, hidden: int, nonlinearity: Activation, outputs: int) -> Node:
    x = Activate(linear(x, module["linear_fc1"], hidden, bias=True), nonlinearity)
    return linear(x, module["linear_fc2"], outputs, bias=True)


def inputs(pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
    config = blocks.vision_config(config)
    patches = cut(pixels, scale, config.count("patch_size"), config.count("spatial_merge_size"))
    side = isqrt(config.count("num_position_embeddings"))
    corners = list(product(_neighbours(patches.y, side), _neighbours(patches.x, side)))
    entries = [row * side + column for (row, _), (column, _) in corners]
    shares = [down * across for (_, down), (_, across) in corners]
    patches = patches._replace(values=np.column_stack([patches.values, *shares]))
    return patches.inputs(patches.y, patches.x, *entries)


def _neighbours(indices: Ints, side: int) -> list[tuple[Ints, Floats]]:
    """Stretch an axis over the whole table. Return the entries on either side, and their weights."""
    last = max(1, int(indices.max()))
    before, remainder = np.divmod(indices * (side - 1), last)
    beyond = (remainder / last).astype(np.float32)
    return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]
