"""Detects this machine's GPUs and memory."""

import gc
import importlib.util
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings
from baton_kernels import cgroups

logger = logging.getLogger(__name__)

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD and WSL
_TRANSIENT_ERROR = re.compile("busy or unavailable|out of memory|not yet initialized")  # CUDA's messages
_PROBE_SECONDS = 300


class Card(NamedTuple):
    """The facts about a GPU that do not depend on what else is running on it."""

    name: str
    total_bytes: int
    has_bfloat16: bool


def find_cards(settings: EngineSettings, *, in_child: bool = False) -> list[Card]:
    """List the visible GPUs, or none if the settings use none. Without a driver, torch is not imported.

    A process that will not compute passes `in_child`, so that it loads neither torch nor CUDA itself.
    """
    is_interpreted = settings.backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    has_driver = any(Path(node).exists() for node in _DRIVERS)
    if settings.backend not in ("auto", "triton") or is_interpreted or not has_driver:
        return []
    found = _probe_in_child() if in_child and "torch" not in sys.modules else _probe()
    if not isinstance(found, str):
        return found
    if _TRANSIENT_ERROR.search(found):
        raise _unavailable(found)
    fall_back(settings, found)
    return []


def worker_cards(settings: EngineSettings) -> list[Card]:
    """List the GPUs that one worker would use on this machine: the first visible ones, one per rank."""
    return find_cards(settings)[: settings.local_ranks]


def fall_back(settings: EngineSettings, reason: str) -> None:
    """Warn that `--backend auto` falls back to the CPU. With `--backend triton`, raise instead."""
    if settings.backend != "auto":
        raise StartupError(f"{reason} To run without the GPU, pass --backend cpu.")
    logger.warning("Baton runs on the CPU. %s --backend cpu silences this warning.", reason)


def _probe() -> list[Card] | str:
    """Return the GPUs, or the reason why none is usable. This creates no CUDA context."""
    import torch

    if not importlib.util.find_spec("triton") or not torch.cuda.device_count():
        return (
            "This host has a GPU driver, but torch or triton cannot use it. "
            "Install a GPU build of torch, and check CUDA_VISIBLE_DEVICES."
        )
    try:
        # Until CUDA has started, the count comes from NVML, which works with a driver of any age.
        torch.cuda.init()  # type: ignore[no-untyped-call]
        found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return (
            f"This host has a GPU, but torch {torch.__version__} cannot start CUDA ({_first_line(error)}). "
            "Check that the driver is new enough for this build of torch."
        )
    return [Card(gpu.name, gpu.total_memory, bool(torch.version.hip) or gpu.major >= 8) for gpu in found]


def _probe_in_child() -> list[Card] | str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unavailable(f"Its driver gave no answer in {_PROBE_SECONDS} s.") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        raise StartupError(f"torch could not list the GPUs: {cause}. To run without one, pass --backend cpu.")
    found = json.loads(child.stdout.splitlines()[-1])
    return found if isinstance(found, str) else [Card(*fields) for fields in found]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _unavailable(cause: str) -> StartupError:
    """A transient fault is an error: after a CPU fallback the fingerprint would differ from the peers'."""
    return StartupError(
        f"The GPU is busy or not ready. {cause} Start again when it is free, or pass --backend cpu."
    )


def take_gpu(local_rank: int) -> None:
    """Make the GPU of this local rank the process's current device."""
    import torch

    try:
        torch.cuda.set_device(local_rank)
    except RuntimeError as error:
        raise _unavailable(f"{_first_line(error)}.") from None


def free_gpu_bytes() -> int:
    """Return the free memory on this process's GPU. This creates a CUDA context."""
    import torch

    try:
        return torch.cuda.mem_get_info()[0]
    except RuntimeError as error:
        raise _unavailable(f"{_first_line(error)}.") from None


def release_memory() -> None:
    """Free the engines that are no longer used. Their parts refer to each other, so it takes a collection."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def host_bytes() -> int:
    """Return the memory that this process may use: the machine's, or its cgroup's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, cgroups.memory_limit() or physical)


if __name__ == "__main__":
    print(json.dumps(_probe()))
