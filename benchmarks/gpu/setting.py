"""The device, the sizes that suit it, and how things are timed and compared on it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.triton.device import Device
from baton_kernels.weights import Dtype
from benchmarks.gpu import seeded, shapes

_WEIGHTS_SHARE = 0.75  # of a card. A model that needs more loses layers


class Setting:
    def __init__(self, scratch: Path) -> None:
        self.device, self.scratch = Device.find(), scratch
        self.is_card = self.device.is_card
        self.half = torch.bfloat16 if self.is_card else torch.float16  # the interpreter has no bfloat16
        self.dtype: Dtype = "bfloat16" if self.is_card else "float32"  # of an engine

    def size(self, on_card: int, interpreted: int) -> int:
        return on_card if self.is_card else interpreted

    def engine_settings(self) -> EngineSettings:
        return EngineSettings(backend="triton", dtype=self.dtype, cache_dir=self.scratch)

    def config(self, name: str = shapes.LLAMA, layers: int | None = None) -> dict[str, Any]:
        """Return a model's config with `layers` layers, or else with as many as fit the GPU."""
        config = shapes.CONFIGS[name]
        if not self.is_card:
            return config | {key: size for key, size in shapes.SMALL.items() if key in config}
        if layers:
            return config | {"num_hidden_layers": layers}
        whole = ModelSpec.read(seeded.write_config(self.scratch / name, config), EngineSettings())
        fitting = min(1.0, _WEIGHTS_SHARE * torch.cuda.mem_get_info()[1] / whole.encoded_graph.weight_bytes())
        return config | {"num_hidden_layers": int(config["num_hidden_layers"] * fitting)}

    def spec(self, config: dict[str, Any], settings: EngineSettings) -> ModelSpec:
        """Return a model whose seeded weights are generated in memory."""
        return seeded.spec(seeded.write_config(self.scratch / "config", config), settings)

    def checkpoint(self) -> Path:
        """Write the dense model's checkpoint for a server, and return its folder."""
        return seeded.write(self.scratch / "checkpoint", self.config())

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device.place).to(self.half)

    def compile(self, *works: Callable[[Device], object]) -> None:
        """Compile the kernels in parallel. Timing them first would compile them one by one."""
        if self.is_card:
            with self.device.compiling() as compiler:
                for work in works:
                    work(compiler)

    def seconds(self, *works: Callable[[Device], object], rounds: int = 7) -> list[float]:
        """Return median times over alternating rounds. On a GPU, CUDA graphs leave out Python's time."""
        # A twin has memory of its own for graphs. torch refuses to use again that of graphs which were freed.
        repeats, times, device = self.size(8, 1), [], replace(self.device)

        def repeated(work: Callable[[Device], object]) -> Callable[[], object]:
            def launches() -> None:
                for _ in range(repeats):
                    work(device)

            launches()
            return device.capture(launches) if self.is_card else launches

        self.compile(*works)
        replays = [*map(repeated, works)]
        for _ in range(self.size(rounds, 1)):
            moments = [self._now()]
            for replay in replays:
                replay()
                moments.append(self._now())
            times.append(np.diff(moments) / repeats)
        return [statistics.median(column) for column in zip(*times, strict=True)]

    def _now(self) -> float:
        if self.is_card:
            torch.cuda.synchronize()
        return time.perf_counter()


def verdict(claim: str, holds: bool) -> str:
    return f"{claim}: {'yes' if holds else 'FAILED'}"


def table_row(model: str, workload: str, tokens_per_second: float) -> str:
    """Format one row for the report's table of workloads."""
    return f"| {model} | {workload} | {tokens_per_second:,.0f} |"
