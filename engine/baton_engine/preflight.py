"""Refusals that need only config.json, so that they come before a download."""

import contextlib
import math
import os
from pathlib import Path

import numpy as np

from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.cache import ELEMENT_BYTES
from baton_kernels.ops import Weight
from baton_wire.settings import StartupError


def check(folder: Path, settings: EngineSettings) -> None:
    spec = ModelSpec.read(folder, settings)
    needed, memory = weight_bytes(spec), _memory_bytes()
    if needed > memory:
        advice = "Try --dtype bfloat16, a" if spec.dtype == "float32" else "Use a"
        raise StartupError(
            f"This model's weights take {needed / 1e9:,.1f} GB in {spec.dtype}, but there are "
            f"{memory / 1e9:,.1f} GB of memory. {advice} smaller model or a larger machine."
        )


def weight_bytes(spec: ModelSpec) -> int:
    sizes = []

    def count(name: str, /, *shape: int) -> Weight:
        sizes.append(math.prod(shape))
        return Weight(name, shape, lambda start, stop: np.zeros((stop - start, *shape[1:]), np.float32))

    spec.build(count)
    return sum(sizes) * ELEMENT_BYTES[spec.dtype]


def _memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
