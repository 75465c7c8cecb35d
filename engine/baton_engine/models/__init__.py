"""The supported architectures, by the `model_type` of their config."""

from types import MappingProxyType

from baton_engine.models import llama, minimax_m2, mistral, phi3, qwen2, qwen3

FAMILIES = MappingProxyType(
    {
        "llama": llama.FAMILY,
        "minimax_m2": minimax_m2.FAMILY,
        "mistral": mistral.FAMILY,
        "phi3": phi3.FAMILY,
        "qwen2": qwen2.FAMILY,
        "qwen3": qwen3.FAMILY,
    }
)
