"""The supported vision towers. Each family's file has a `forward`, and an `inputs` that prepares an image."""

from types import MappingProxyType
from typing import NamedTuple, Protocol

from baton_engine.checkpoint.config import Config
from baton_engine.models.module import Module
from baton_engine.vision import gemma3, gemma4, idefics3, mistral3, qwen3_5
from baton_engine.vision.patches import Pixels, PixelScale
from baton_kernels.encoder import EncoderInputs
from baton_kernels.ops import Node


class TowerArchitecture(Protocol):
    """A family's file. Its config is the whole model's, with a `vision_config` and a `text_config`."""

    def forward(self, model: Module) -> Node:
        """Trace the tower and its projector: [image tokens, the language model's hidden size]."""

    def inputs(self, pixels: Pixels, scale: PixelScale, config: Config) -> EncoderInputs:
        """Turn one resized image into a sequence of patches."""


class TowerFamily(NamedTuple):
    architecture: TowerArchitecture
    vision_type: str  # the `model_type` under which transformers knows its `vision_config`
    normalizes: bool = True  # the default of its image processor's `do_normalize`
    has_fixed_size: bool = False  # whether every image is a square of its `image_size`
    max_tokens: int | None = None  # the most that its image processor can be set to give
    separates_rows: bool = False  # whether text tokens lie between the rows of an image's tokens


# By the `model_type` at the top of config.json.
FAMILIES = MappingProxyType(
    {
        "gemma3": TowerFamily(gemma3, "siglip_vision_model", has_fixed_size=True),
        "gemma4": TowerFamily(gemma4, "gemma4_vision", normalizes=False, max_tokens=1120),
        "idefics3": TowerFamily(idefics3, "idefics3_vision", has_fixed_size=True),
        "mistral3": TowerFamily(mistral3, "pixtral", separates_rows=True),
        "qwen3_5": TowerFamily(qwen3_5, "qwen3_5_vision"),
        "qwen3_5_moe": TowerFamily(qwen3_5, "qwen3_5_moe_vision"),
        "smolvlm": TowerFamily(idefics3, "smolvlm_vision", has_fixed_size=True),
    }
)
