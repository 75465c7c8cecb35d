"""Refusals that need only config.json, so that they come before a download."""

import contextlib
import os
from pathlib import Path

from baton_engine import devices
from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.backend import BackendError
from baton_kernels.fusion import fuse
from baton_kernels.triton import support
from baton_wire.settings import StartupError


def check(folder: Path, settings: EngineSettings) -> None:
    settings = devices.settle(folder, settings, free_only=False)
    spec = ModelSpec.read(folder, settings)
    if settings.backend == "triton":
        try:
            support.check(fuse(spec.outline))
        except BackendError as error:
            raise StartupError(str(error)) from None
    memory = devices.gpu_bytes(settings, free_only=False) if devices.gpu_count(settings) else _memory_bytes()
    stored = spec.matrices
    if (needed := spec.outline.weight_bytes()) > memory:
        smaller = {"float32": "--dtype bfloat16", "bfloat16": "--quantization int8 on a CPU"}.get(stored)
        advice = f"Try {smaller}, a" if smaller else "Use a"
        raise StartupError(
            f"This model's weights take {needed / 1e9:,.1f} GB in {stored}, but there are "
            f"{memory / 1e9:,.1f} GB of memory. {advice} smaller model or a larger machine."
        )


def _memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
