"""The `baton` command, and the Python API: `from baton import LLM, SamplingParams`.

The names below are public, and so are the modules that docs/python.md lists. All other modules are private.
Each name is imported on first use, because every worker starts through this file.
"""

from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.inputs import TextPrompt, TokensPrompt
    from baton.llm.engine_args import EngineArgs
    from baton.llm.llm import LLM
    from baton.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from baton.pooling_params import PoolingParams
    from baton.sampling_params import SamplingParams

__all__ = [
    "LLM", "CompletionOutput", "EmbeddingOutput", "EmbeddingRequestOutput", "EngineArgs", "PoolingParams",
    "PoolingRequestOutput", "RequestOutput", "SamplingParams", "ScoringOutput", "ScoringRequestOutput",
    "TextPrompt", "TokensPrompt",
]  # fmt: skip

_MODULE_OF = MappingProxyType({
    "LLM": "llm.llm", "EngineArgs": "llm.engine_args", "SamplingParams": "sampling_params",
    "CompletionOutput": "outputs", "RequestOutput": "outputs",
    "PoolingParams": "pooling_params", "PoolingRequestOutput": "outputs",
    "EmbeddingOutput": "outputs", "EmbeddingRequestOutput": "outputs",
    "ScoringOutput": "outputs", "ScoringRequestOutput": "outputs",
    "TextPrompt": "inputs", "TokensPrompt": "inputs",
})  # fmt: skip


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(f"baton.{_MODULE_OF[name]}"), name)
