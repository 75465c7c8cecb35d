"""How `baton serve` spreads its workers over a host's GPUs."""

import os
from typing import NamedTuple

# torch's ROCm build reads both, and prefers the first.
_VISIBLE_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class GpuAssignment(NamedTuple):
    flags: list[str]
    variables: dict[str, str]


def default_prefill_workers(decode_workers: int, gpus: int, ranks: int) -> int:
    """Choose one, unless it would share a GPU, where its copy of the weights would displace KV cache."""
    return 0 if 0 < gpus < (decode_workers + 1) * ranks else 1


def min_memory_share(workers: int, gpus: int, utilization: float, ranks: int = 1) -> float:
    """Return the smallest fraction of a GPU's memory that any worker gets."""
    return utilization / -(-workers // max(1, gpus // ranks)) if gpus else utilization


def assign_gpus(workers: int, gpus: int, utilization: float, ranks: int = 1) -> list[GpuAssignment]:
    """Assign GPUs round-robin, one to each rank. Workers that share a GPU divide its memory equally."""
    if not gpus:
        return [GpuAssignment([], {}) for _ in range(workers)]
    variable = next((name for name in _VISIBLE_DEVICES if name in os.environ), _VISIBLE_DEVICES[-1])
    names = os.environ[variable].split(",") if variable in os.environ else [str(gpu) for gpu in range(gpus)]
    firsts = [worker % max(1, gpus // ranks) * ranks for worker in range(workers)]
    assigned = [",".join(name.strip() for name in names[first : first + ranks]) for first in firsts]
    shares = {ids: f"--gpu-memory-utilization={utilization / assigned.count(ids):.6g}" for ids in assigned}
    return [GpuAssignment([shares[ids]], {variable: ids}) for ids in assigned]
