"""Gemma 3: SigLIP, average pooling down to a fixed number of tokens, a norm and a projection."""

from math import isqrt

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import rms_norm
from baton_engine.models.module import Module
from baton_engine.vision import siglip
from baton_engine.vision.blocks import text_config, vision_config, vision_module
from baton_engine.vision.patches import Pixels, PixelScale
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Linear, Node, Pool, Projection


def forward(model: Module) -> Node:
    tower = vision_module(model, "vision_tower")
    tower["head"].ignore()  # SigLIP's own pooling, whose result Gemma does not use
    x = siglip.forward(tower)
    x = Pool(x, "mean", _kernel_size(model.config) ** 2)

    projector = model["multi_modal_projector"].with_config(rms_norm_eps=tower.config.number("layer_norm_eps"))
    x = rms_norm(x, projector["mm_soft_emb_norm"], shift=1.0)
    outputs = text_config(model.config).count("hidden_size")
    return Linear(
        x, Projection(projector.tensor("mm_input_projection_weight", x.width, outputs).transposed())
    )


def inputs(pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
    return siglip.inputs(pixels, scale, vision_config(config), _kernel_size(config))


def _kernel_size(config: Config) -> int:
    side, tokens = siglip.patches_per_side(vision_config(config)), config.count("mm_tokens_per_image", 256)
    if isqrt(tokens) ** 2 != tokens or side % isqrt(tokens):
        raise StartupError(
            f"The model's mm_tokens_per_image is {tokens}, but {side} x {side} patches do not divide into "
            "that many equal squares."
        )
    return side // isqrt(tokens)
