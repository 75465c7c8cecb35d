"""Reads a command's LoRA flags, and turns an adapter that is given as MODEL into its base and those flags."""

import argparse
from dataclasses import replace

from baton.download.adapters import FineTune, find_fine_tune
from baton.flags import read
from baton_engine.settings import EngineSettings, LoraSettings, SourceSettings


def replace_by_base(arguments: argparse.Namespace) -> FineTune | None:
    """If MODEL is an adapter, put its base in its place, with room for it. `--revision` is the adapter's."""
    has_workers = hasattr(arguments, "enable_lora")  # a gateway has no such flags
    source = engine_settings(arguments) if has_workers else read(SourceSettings, arguments)
    fine_tune = find_fine_tune(arguments.model, source.revision)
    if fine_tune is None:
        return None
    if fine_tune.base is None:
        arguments.applies_adapter = True
    else:
        arguments.model = fine_tune.base
        arguments.revision = fine_tune.base_revision or "main"  # or BATON_REVISION would apply to it too
    if has_workers:
        arguments.enable_lora = True
        arguments.max_lora_rank = max(read(LoraSettings, arguments).max_lora_rank, fine_tune.rank)
    return fine_tune


def engine_settings(arguments: argparse.Namespace) -> EngineSettings:
    lora, applies_adapter = read(LoraSettings, arguments), "applies_adapter" in arguments
    return replace(read(EngineSettings, arguments), lora=lora, applies_adapter=applies_adapter)
