"""SigLIP's vision transformer, used by Idefics3 and Gemma 3: a pre-norm ViT for one size of image."""

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import layer_norm, linear
from baton_engine.models.encoders.blocks import activation, multi_head_attention
from baton_engine.models.module import Module
from baton_engine.vision import blocks
from baton_engine.vision.patches import Pixels, PixelScale, cut
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Activate, Embed, HiddenStates, Linear, Node
from baton_wire.images import CHANNELS, ImageError


def patches_per_side(config: Config) -> int:
    return config.count("image_size") // config.count("patch_size")


def forward(tower: Module) -> Node:
    config = tower.config
    config.choice("num_channels", [CHANNELS])
    width, size = config.count("hidden_size"), config.count("patch_size")
    eps = config.number("layer_norm_eps")
    embed = blocks.convolution(tower["embeddings.patch_embedding"], width, CHANNELS, size, size, bias=True)
    positions = Embed(tower["embeddings.position_embedding"].weight(patches_per_side(config) ** 2, width))
    x = positions + Linear(HiddenStates(CHANNELS * size**2), embed)
    for layer in tower.layers("encoder.layers"):
        x = x + _attention(layer_norm(x, layer["layer_norm1"], eps), layer["self_attn"])
        x = x + _mlp(layer_norm(x, layer["layer_norm2"], eps), layer["mlp"])
    return layer_norm(x, tower["post_layernorm"], eps)


def _attention(x: Node, module: Module) -> Node:
    module = module.with_config(head_dim=blocks.even_head_size(module.config))
    attended = multi_head_attention(x, module["q_proj"], module["k_proj"], module["v_proj"])
    return linear(attended, module["out_proj"], x.width, bias=True)


def _mlp(x: Node, module: Module) -> Node:
    hidden = linear(x, module["fc1"], module.config.count("intermediate_size"), bias=True)
    return linear(
        Activate(hidden, activation(module.config, "hidden_act")), module["fc2"], x.width, bias=True
    )


def inputs(pixels: Pixels, scale: PixelScale, config: Config, merge: int) -> EncoderInputs:
    """`config` is the tower's own. A patch's id is its row in the table of positions."""
    (height, width, _), wanted = pixels.shape, config.count("image_size")
    if (height, width) != (wanted, wanted):
        raise ImageError(
            f"The image is {width} x {height} pixels, but this model takes {wanted} x {wanted}. "
            "Resize it as the model's image processor does."
        )
    size, side = config.count("patch_size"), patches_per_side(config)
    covered = side * size  # the convolution leaves out a margin that is less than a patch
    patches = cut(pixels[:covered, :covered], scale, size, merge)
    return patches.inputs(patches.y * side + patches.x)
