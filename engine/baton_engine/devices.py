"""Which back end a worker runs on, and the settings whose defaults follow from that."""

import contextlib
import importlib.util
import logging
import os
from dataclasses import replace
from pathlib import Path

from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels import sharding
from baton_wire.settings import StartupError

logger = logging.getLogger(__name__)

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
_GPU_STEP_TOKENS = 2048
_GPU_RESERVE = 1024**3  # for the driver's context, kernels and graphs
_HOST_RESERVE = 1024**3  # for the processes themselves, and the system


def _has_driver() -> bool:
    return any(Path(node).exists() for node in _DRIVERS)


def gpu_count(settings: EngineSettings) -> int:
    """Of those that these settings would use. Without a driver, torch is not even imported."""
    if settings.backend not in ("auto", "triton") or not _has_driver():
        return 0
    import torch

    return torch.cuda.device_count() if importlib.util.find_spec("triton") else 0


def take_gpu(local_rank: int, ranks: int, gpus: int) -> None:
    """Each of a machine's ranks has a card of its own."""
    if ranks > gpus:
        raise StartupError(
            f"This machine has {ranks} of the worker's ranks, but {gpus} GPUs are visible. "
            "Lower --tensor-parallel-size, or raise --nnodes."
        )
    import torch

    torch.cuda.set_device(local_rank)


def gpu_bytes(settings: EngineSettings, *, free_only: bool) -> int:
    """What this worker may take of its card."""
    import torch

    share = int(settings.gpu_memory_utilization * torch.cuda.get_device_properties(None).total_memory)
    return min(share, torch.cuda.mem_get_info()[0]) if free_only else share


def host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _fit_to_host(folder: Path, settings: EngineSettings) -> EngineSettings:
    """Where two workers' default pools would not fit, they shrink, but never so far as to cut the context."""
    if settings.kv_cache_memory is not None:
        return settings
    spec = ModelSpec.read(folder, settings)
    share = (host_bytes() - _HOST_RESERVE - spec.outline.weight_bytes()) // 2
    context = spec.cache.most_blocks(spec.context_limit, settings.step_rows) * spec.cache.block_bytes
    return replace(settings, kv_cache_memory=min(max(share, context), settings.pool_bytes))


def settle(folder: Path, settings: EngineSettings, *, free_only: bool) -> EngineSettings:
    """Choose the back end, size the pool, and on a GPU the step too."""
    if not gpu_count(settings):
        if free_only and settings.backend == "auto" and _has_driver():
            logger.warning(
                "This host has a GPU driver, but torch or triton cannot use it, so Baton runs on the CPU. "
                "Install a GPU build of torch, or pass --backend cpu."
            )
        settings = _fit_to_host(folder, settings)
        return replace(settings, backend="cpu") if settings.backend == "auto" else settings
    rows = settings.max_num_batched_tokens or _GPU_STEP_TOKENS
    settings = replace(settings, backend="triton", max_num_batched_tokens=rows)
    if settings.kv_cache_memory is not None:
        return settings
    spec = ModelSpec.read(folder, replace(settings, max_model_len=None))
    size = settings.tensor_parallel_size
    graph = sharding.shard(spec.outline, 0, size) if size > 1 else spec.outline  # the first rank has the most
    block_bytes = sharding.cache_shape(spec.cache, 0, size).block_bytes
    available = gpu_bytes(settings, free_only=free_only)
    needed = graph.weight_bytes() + _workspace(spec, settings, rows)
    if available - needed < block_bytes:
        raise StartupError(
            f"This model needs {needed / 1e9:,.1f} GB before any KV, but this worker has "
            f"{available / 1e9:,.1f} GB of its GPU. Raise --gpu-memory-utilization, run fewer workers on the "
            "card, quantize it, or raise --tensor-parallel-size."
        )
    return replace(settings, kv_cache_memory=(available - needed) * spec.cache.block_bytes // block_bytes)


def _workspace(spec: ModelSpec, settings: EngineSettings, rows: int) -> int:
    """A step's activations twice over, for the allocator's slack, and the sampler's copies of the logits."""
    outputs = max(settings.max_num_seqs, 256)
    return (
        _GPU_RESERVE + 2 * spec.outline.activation_bytes(rows, outputs) + 8 * outputs * spec.config.vocabulary
    )
