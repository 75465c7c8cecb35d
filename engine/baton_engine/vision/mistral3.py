"""Mistral 3: Pixtral, a Llama-like ViT with 2D RoPE for images of any shape, then a patch merger and an MLP.

The ids are a patch's row and column. The [IMG_BREAK] and [IMG_END] tokens between an image's rows are text.
"""

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import linear, project, projection, rms_norm, split
from baton_engine.models.encoders.blocks import activation
from baton_engine.models.module import Module
from baton_engine.vision import blocks
from baton_engine.vision.patches import Pixels, PixelScale, cut
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Activate, Concat, Glu, HiddenStates, Linear, Node, Pool
from baton_wire.images import CHANNELS


def forward(model: Module) -> Node:
    config, text = model.config, blocks.text_config(model.config)
    config.choice("vision_feature_layer", [-1])
    x = _pixtral(blocks.vision_module(model, "vision_tower").with_config(rms_norm_eps=1e-5))

    projector = model["multi_modal_projector"].with_config(rms_norm_eps=text.number("rms_norm_eps"))
    merged = _unfold(rms_norm(x, projector["norm"]), _merge_size(config) ** 2)
    x = linear(merged, projector["patch_merger.merging_layer"], x.width)
    bias = config.flag("multimodal_projector_bias")
    x = linear(x, projector["linear_1"], text.count("hidden_size"), bias=bias)
    x = Activate(x, activation(config, "projector_hidden_act"))
    return linear(x, projector["linear_2"], x.width, bias=bias)


def _pixtral(tower: Module) -> Node:
    tower.config.choice("num_channels", [CHANNELS])
    width, size = tower.config.count("hidden_size"), tower.config.count("patch_size")
    embed = blocks.convolution(tower["patch_conv"], width, CHANNELS, size, size, bias=False)
    x = rms_norm(Linear(HiddenStates(CHANNELS * size**2), embed), tower["ln_pre"])
    for layer in tower.layers("transformer.layers"):
        x = x + _attention(rms_norm(x, layer["attention_norm"]), layer["attention"])
        x = x + _mlp(rms_norm(x, layer["ffn_norm"]), layer["feed_forward"])
    return x


def _attention(x: Node, module: Module) -> Node:
    frequencies = blocks.frequencies(module.config, blocks.even_head_size(module.config))
    table = blocks.axial_rope(frequencies[::2], frequencies[1::2])
    q, k, v = project(x, *(projection(module[f"{name}_proj"], x.width, x.width) for name in "qkv"))
    return linear(blocks.rotary_attention(q, k, v, table), module["o_proj"], x.width)


def _mlp(x: Node, module: Module) -> Node:
    hidden = module.config.count("intermediate_size")
    gate, up = (linear(x, module[name], hidden) for name in ("gate_proj", "up_proj"))
    return linear(Glu(gate, up, activation(module.config, "hidden_act")), module["down_proj"], x.width)


def _unfold(x: Node, count: int) -> Node:
    """Merge each run of `count` patches into one row, channel by channel as torch's `unfold` does."""
    merged, *others = split(Pool(x, "concat", count), *[x.width] * count)
    for patch in others:
        merged = Concat(merged, patch, x.width)
    return merged


def inputs(pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
    patches = cut(pixels, scale, blocks.vision_config(config).count("patch_size"), _merge_size(config))
    return patches.inputs(patches.y, patches.x)


def _merge_size(config: Config) -> int:
    return config.count("spatial_merge_size", 2)
