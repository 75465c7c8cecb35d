"""The supported architectures. Each family's file has a `forward`, which is traced once into a graph."""

import importlib
from types import MappingProxyType

from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Tensors
from baton_engine.models.module import Module
from baton_kernels.graph import Graph

# Maps a config's `model_type` to the module that defines its `forward`.
FAMILIES = MappingProxyType(
    {
        "deepseek_v3": "deepseek_v3",
        "gemma3_text": "gemma3",
        "gemma4_text": "gemma4",
        "gemma4_unified_text": "gemma4",
        "glm4_moe": "glm4_moe",
        "glm4_moe_lite": "deepseek_v3",
        "gpt_oss": "gpt_oss",
        "granite": "granite",
        "granitemoe": "granite",
        "granitemoehybrid": "granitemoehybrid",
        "lfm2": "lfm2",
        "lfm2_moe": "lfm2_moe",
        "lfm3": "lfm3",
        "llama": "llama",
        "minimax_m2": "minimax_m2",
        "ministral": "mistral",
        "ministral3": "ministral3",
        "mistral": "mistral",
        "mixtral": "mixtral",
        "nemotron_h": "nemotron_h",
        "phi3": "phi3",
        "qwen2": "qwen2",
        "qwen3": "qwen3",
        "qwen3_5_moe_text": "qwen3_5",
        "qwen3_5_text": "qwen3_5",
        "qwen3_moe": "qwen3_moe",
        "qwen3_next": "qwen3_next",
        "smollm3": "smollm3",
    }
)


def trace(config: Config, tensors: Tensors) -> Graph:
    family = importlib.import_module(f"{__name__}.{FAMILIES[config.get('model_type')]}")
    return Graph({"logits": family.forward(Module(config, tensors))})
