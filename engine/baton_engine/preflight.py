"""Refusals that need only config.json, so that they come before a download."""

import logging
from pathlib import Path
from types import MappingProxyType

from baton_engine import devices
from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_wire.identity import Identity
from baton_wire.settings import StartupError

logger = logging.getLogger(__name__)

_SMALLER = MappingProxyType(
    {"float32": "--dtype bfloat16", "bfloat16": "--quantization int8", "int8": "--quantization int4"}
)


def check(folder: Path, settings: EngineSettings, workers: int = 1) -> None:
    settings = devices.settle(folder, settings, free_only=False)
    spec = ModelSpec.read(folder, settings)
    memory = (
        devices.gpu_bytes(settings, free_only=False) if devices.gpu_count(settings) else devices.host_bytes()
    )
    sharers = settings.tensor_parallel_size if devices.gpu_count(settings) else settings.nnodes
    stored = spec.dtype if spec.quantization == "none" else spec.quantization
    if (needed := spec.outline.weight_bytes() // sharers) > memory:
        smaller = _SMALLER.get(stored)
        advice = f"Try {smaller}, a" if smaller else "Use a"
        raise StartupError(
            f"This model's weights take {needed / 1e9:,.1f} GB in {stored}, but there are "
            f"{memory / 1e9:,.1f} GB of memory. {advice} smaller model or a larger machine."
        )
    if not devices.gpu_count(settings) and (whole := needed + workers * settings.pool_bytes) > memory:
        logger.warning(
            "The weights and %s take %s GB when full, but there are %s GB of memory. "
            "Lower --kv-cache-memory, or a worker may be killed.",
            "the KV pool" if workers == 1 else f"{workers} KV pools",
            f"{whole / 1e9:,.1f}",
            f"{memory / 1e9:,.1f}",
        )


def check_draft(target: Path, draft: Path, settings: EngineSettings) -> None:
    if not settings.speculation:
        raise StartupError("A draft model is for speculation. Leave out --no-speculation.")
    ours, theirs = (Identity.read(folder) for folder in (target, draft))
    field = "tokenizer" if ours.tokenizer and theirs.tokenizer else "vocab_size"
    own, other = (
        each.tokenizer if field == "tokenizer" else each.shape.get(field) for each in (ours, theirs)
    )
    if own != other:
        raise StartupError(
            f"The draft model in {draft} has another vocabulary than the model: its {field} is {other}, and "
            f"the model's is {own}. Give --speculative-model a smaller model of the same family."
        )
