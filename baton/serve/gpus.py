"""How `baton serve` spreads its workers over a host's GPUs."""

import os
from collections import Counter
from typing import NamedTuple

# torch's ROCm build reads both, and prefers the first.
_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class Seat(NamedTuple):
    flags: list[str]
    variables: dict[str, str]


def default_prefill_workers(decode_workers: int, gpus: int, ranks: int) -> int:
    """On a card that it shared, a prefill worker's copy of the weights would take the place of KV."""
    return 0 if 0 < gpus < (decode_workers + 1) * ranks else 1


def least_share(workers: int, gpus: int, utilization: float, ranks: int = 1) -> float:
    """Of a card's memory, that any of the workers gets."""
    return utilization / -(-workers // max(1, gpus // ranks)) if gpus else utilization


def seats(workers: int, gpus: int, utilization: float, ranks: int = 1) -> list[Seat]:
    """Cards are dealt out in turn, one for each rank. Workers that share one divide its memory equally."""
    if not gpus:
        return [Seat([], {}) for _ in range(workers)]
    variable = next((name for name in _VARIABLES if name in os.environ), _VARIABLES[-1])
    names = os.environ[variable].split(",") if variable in os.environ else [str(gpu) for gpu in range(gpus)]
    firsts = [worker % max(1, gpus // ranks) * ranks for worker in range(workers)]
    dealt = [",".join(name.strip() for name in names[first : first + ranks]) for first in firsts]
    sharing = Counter(dealt)
    return [
        Seat([f"--gpu-memory-utilization={utilization / sharing[name]:.6g}"], {variable: name})
        for name in dealt
    ]
