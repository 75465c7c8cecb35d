"""A LoRA adapter as the engine holds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton_config.settings import StartupError
from baton_kernels.backend import AdapterPart, LowRank, Replacement

MERGE_ADVICE = "Merge it into its base model with PEFT's merge_and_unload(), and load the result."


class AdapterError(StartupError):
    """An adapter cannot be used. The message is for the user, and the engine is as it was."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter that has been fitted to one model's graph. It is in memory, and needs no file."""

    digest: str  # of its content. Caches and workers know it by this, and never by a name or a path
    matrices: Mapping[int, AdapterPart]  # by the ops' targets
    adapts_tower: bool = False  # its file also has tensors for a vision tower, which are not applied


def flatten(parts: Mapping[int, AdapterPart]) -> list[tuple[Any, ...]]:
    """Turn an adapter's parts into numbers and arrays, for a message to the other ranks."""
    return [(target, isinstance(own, LowRank), len(own[0]), *own) for target, own in parts.items()]


def unflatten(message: list[Any]) -> dict[int, AdapterPart]:
    """Undo `flatten`, whose arrays have arrived as bytes."""
    parts: dict[int, AdapterPart] = {}
    for target, is_low_rank, count, first, second in message:
        values = np.frombuffer(second, np.float32)
        if is_low_rank:
            parts[target] = LowRank(
                np.frombuffer(first, np.float32).reshape(count, -1), values.reshape(-1, count)
            )
        else:
            parts[target] = Replacement(np.frombuffer(first, np.int64), values.reshape(count, -1))
    return parts
