"""Small seeded vision towers written by transformers, and what transformers makes of an image with them."""

import copy
import math

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from baton_engine.settings import EngineSettings
from baton_engine.vision.tower import VisionTower
from benchmarks.testbed import checkpoints

MAX_PATCHES = 256

# The families share these shapes, so that a card compiles few kernels. Most published heads are 72 wide too.
_TOWER = {
    "hidden_size": 144,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_SIGLIP = _TOWER | {"image_size": 24, "layer_norm_eps": 0.01}
_ROPE = {"rope_parameters": {"rope_theta": 30.0}}
_QWEN = _TOWER | _ROPE | {"out_hidden_size": 64, "num_position_embeddings": 25}
_GEMMA4 = _TOWER | _ROPE | {"head_dim": 72, "position_embedding_size": 64, "rms_norm_eps": 0.01}
_TEXT = checkpoints.SMALL | {"num_hidden_layers": 1, "vocab_size": 16, "head_dim": 16, "rms_norm_eps": 0.3}
_GEMMA4_TEXT = {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "pad_token_id": 0}
_COLOURS = {"image_mean": [0.4, 0.5, 0.7], "image_std": [0.3, 0.2, 0.25]}
_QWEN_PROCESSOR = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2400})
_GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70, "do_resize": False}


def _tiles(side):
    return _COLOURS | {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}


# A model type, its vision config, the rest of its config, and its image processor.
CASES = {
    "idefics3": ("idefics3", _SIGLIP, {}, Idefics3ImageProcessorPil(**_tiles(24))),
    "smolvlm with a margin": (
        "smolvlm",
        _SIGLIP | {"image_size": 26, "hidden_act": "gelu"},
        {"scale_factor": 3},
        SmolVLMImageProcessorPil(**_tiles(26)),
    ),
    "gemma 3": (
        "gemma3",
        _SIGLIP,
        {"mm_tokens_per_image": 4},
        Gemma3ImageProcessorPil(size={"height": 24, "width": 24}),
    ),
    "gemma 4, clipped": (
        "gemma4",
        _GEMMA4 | {"num_key_value_heads": 2, "use_clipped_linears": True},
        {"text_config": _GEMMA4_TEXT},
        Gemma4ImageProcessorPil(**_GEMMA4_PROCESSOR),
    ),
    "gemma 4, standardized": (
        "gemma4",
        _GEMMA4 | {"num_key_value_heads": 1, "standardize": True},
        {"text_config": _GEMMA4_TEXT},
        Gemma4ImageProcessorPil(**_GEMMA4_PROCESSOR),
    ),
    "mistral 3": (  # its processor rounds sides up to whole tokens, and so is given their size
        "mistral3",
        _TOWER | _ROPE | {"hidden_act": "silu"},
        {"multimodal_projector_bias": True},
        PixtralImageProcessorPil(patch_size=8, size={"longest_edge": 56}),
    ),
    "qwen3.5": ("qwen3_5", _QWEN, {"text_config": {"layer_types": ["full_attention"]}}, _QWEN_PROCESSOR),
    "qwen3.5 with experts": (
        "qwen3_5_moe",
        _QWEN,
        {"text_config": {"num_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"]}},
        _QWEN_PROCESSOR,
    ),
}
MAIN_CASES = ["idefics3", "gemma 3", "gemma 4, clipped", "gemma 4, standardized", "mistral 3", "qwen3.5"]


def picture(height, width):
    generator = np.random.default_rng([height, width])
    return Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8))


PICTURES = [picture(36, 60), picture(12, 12), picture(48, 24)]


def _seeded(name, shape):
    """Far larger than the usual start, so that attention is sharp and a fault in it changes the result."""
    values = torch.tensor(checkpoints.noise(name, shape))
    if len(shape) == 0:  # Gemma 4's clipping bounds
        return (2 + 0.2 * values) * (-1 if name.endswith("min") else 1)
    if "position_embedding" in name or "pos_embed" in name:
        return values
    if len(shape) > 1:
        return values * (1.5 / math.sqrt(math.prod(shape[1:])))
    if "q_norm" in name:  # Gemma 4's scores have no scale of their own
        return (0.2 * values + 1) / 4
    return 0.2 * values + (not name.endswith("bias"))


def write(folder, case, text=None, tower=(), **outer):
    """`text` replaces the language model's config. `tower` adds to the tower's, and `outer` to the top."""
    model_type, vision, fields, processor = CASES[case]
    text = text or _TEXT | fields.get("text_config", {})
    fields = fields | outer | {"vision_config": vision | dict(tower), "text_config": text}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(fields)))
    for name, tensor in model.state_dict().items():
        tensor.copy_(_seeded(name, tensor.shape))
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load(folder, dtype="float32", max_patches=MAX_PATCHES, **settings):
    return VisionTower.load(folder, EngineSettings(backend="cpu", **settings), dtype, max_patches)


def assert_no_further(ours, theirs, truth):
    """Compare the distances from `truth`, for the mean row and for the worst."""
    our_errors, their_errors = (np.abs(each - truth).mean(1) for each in (ours, theirs))
    np.testing.assert_array_less(our_errors.mean(), their_errors.mean())
    np.testing.assert_array_less(our_errors.max(), their_errors.max())


class Oracle:
    """transformers' model and PIL image processor."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil")

    def resized(self, pictures):
        """Return what a gateway would send for these pictures: the processor's images, still in bytes."""
        return [pixels for each in pictures for pixels in self._resized(each)]

    def _resized(self, picture):
        given = self._processor([picture], do_rescale=False, do_normalize=False, return_tensors="np")
        values = given["pixel_values"].astype(np.uint8)
        if "image_grid_thw" in given:  # Qwen's and Gemma 4's processors give only patches
            height, width = given["image_grid_thw"][0, 1:] * self._processor.patch_size
        elif "image_position_ids" in given:
            width, height = (given["image_position_ids"][0].max(0) + 1) * self._processor.patch_size
        else:
            return list(values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1))
        return [np.asarray(picture.resize((width, height), self._processor.resample))]

    def embeddings(self, pictures):
        return np.concatenate([self._embeddings(each) for each in pictures])

    @torch.no_grad()
    def _embeddings(self, picture):
        features = self.model.model.get_image_features(**self.processed([picture]), return_dict=True)
        return torch.cat([each.flatten(0, -2) for each in features.pooler_output]).float().numpy()

    def processed(self, pictures):
        given = self._processor(pictures, return_tensors="pt")
        return {key: value for key, value in given.items() if not key.startswith("num_")}
