"""A LoRA adapter as the engine holds it."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton_config.settings import StartupError
from baton_kernels.backend import LowRank

MERGE_ADVICE = "Merge it into its base model with PEFT's merge_and_unload(), and load the result."


class AdapterError(StartupError):
    """An adapter cannot be used. The message is for the user, and the engine is as it was."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter that has been fitted to one model's graph. It is in memory, and needs no file."""

    digest: str  # of its matrices and scaling. Caches know it by this, and never by a name or a path
    matrices: Mapping[int, LowRank]  # by `Lora.target`
    adapts_tower: bool = False  # its file also has tensors for a vision tower, which are not applied
