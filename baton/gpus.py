"""How `baton serve` spreads its workers over a host's GPUs."""

import os
from collections import Counter
from typing import NamedTuple

# torch's ROCm build reads both, and prefers the first.
_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class Seat(NamedTuple):
    flags: list[str]
    variables: dict[str, str]


def seats(workers: int, gpus: int, utilization: float) -> list[Seat]:
    """The cards are dealt out in turn, and workers that share one divide its memory equally."""
    if not gpus:
        return [Seat([], {}) for _ in range(workers)]
    variable = next((name for name in _VARIABLES if name in os.environ), _VARIABLES[-1])
    names = os.environ[variable].split(",") if variable in os.environ else [str(gpu) for gpu in range(gpus)]
    dealt = [names[worker % gpus].strip() for worker in range(workers)]
    sharing = Counter(dealt)
    return [
        Seat([f"--gpu-memory-utilization={utilization / sharing[name]:.6g}"], {variable: name})
        for name in dealt
    ]
