"""Idefics3 and SmolVLM: SigLIP, a pixel shuffle that concatenates neighbouring patches, and a projection.

Their image processor splits a picture into square tiles and a thumbnail. Each of those is an image here.
"""

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import linear
from baton_engine.models.module import Module
from baton_engine.vision import siglip
from baton_engine.vision.blocks import text_config, vision_config, vision_module
from baton_engine.vision.patches import Pixels, PixelScale
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Node, Pool


def forward(model: Module) -> Node:
    x = siglip.forward(vision_module(model, "vision_model"))
    x = Pool(x, "concat", _scale_factor(model.config) ** 2)
    return linear(
        x, model["connector.modality_projection.proj"], text_config(model.config).count("hidden_size")
    )


def inputs(pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
    return siglip.inputs(pixels, scale, vision_config(config), _scale_factor(config))


def _scale_factor(config: Config) -> int:
    side, factor = siglip.patches_per_side(vision_config(config)), config.count("scale_factor", 2)
    if side % factor:
        raise StartupError(f"The model's scale_factor of {factor} does not divide a side of {side} patches.")
    return factor
