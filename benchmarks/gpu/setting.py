"""The device, the sizes that suit it, and how things are timed and compared on it."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType

import numpy as np
import torch

from baton_kernels.triton.device import Device
from benchmarks.gpu import seeded

_LLAMA_8B = MappingProxyType({
    "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072,
})  # fmt: skip
_SMALL = MappingProxyType({
    "vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512,
})  # fmt: skip
_BYTES_FOR_A_LAYER = 2e9  # of a card, so that two workers fit


class Setting:
    def __init__(self, scratch: Path) -> None:
        self.device, self.scratch = Device.find(), scratch
        self.is_card = self.device.is_card
        self.sizes = dict(_LLAMA_8B if self.is_card else _SMALL)
        if self.is_card:
            fitting = int(torch.cuda.mem_get_info()[1] / _BYTES_FOR_A_LAYER)
            self.sizes["num_hidden_layers"] = min(self.sizes["num_hidden_layers"], fitting)
        self.half = torch.bfloat16 if self.is_card else torch.float16  # the interpreter has no bfloat16
        self.dtype = "bfloat16" if self.is_card else "float32"  # of an engine

    def size(self, on_card: int, interpreted: int) -> int:
        return on_card if self.is_card else interpreted

    def model(self) -> Path:
        return seeded.write(self.scratch / "model", self.sizes)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device.place).to(self.half)

    def seconds(self, *works: Callable[[], object]) -> list[float]:
        """Medians over alternating rounds. On a card they are captured, so that Python's time is left out."""
        repeats, rounds = self.size(10, 1), []

        def repeated(work: Callable[[], object]) -> Callable[[], object]:
            work()
            return self.device.capture(lambda: [work() is None for _ in range(repeats)])

        replays = [*map(repeated, works)] if self.is_card else works
        for _ in range(self.size(5, 1)):
            moments = [self._now()]
            for replay in replays:
                replay()
                moments.append(self._now())
            rounds.append(np.diff(moments) / repeats)
        return [statistics.median(column) for column in zip(*rounds, strict=True)]

    def _now(self) -> float:
        if self.is_card:
            torch.cuda.synchronize()
        return time.perf_counter()

    def bandwidth(self) -> float:
        """Bytes a second, read and written together."""
        source = torch.zeros(self.size(2**30, 2**16), dtype=torch.uint8, device=self.device.place)
        target = torch.empty_like(source)
        return 2 * len(source) / self.seconds(lambda: target.copy_(source))[0]


def verdict(claim: str, holds: bool) -> str:
    return f"{claim}: {'yes' if holds else 'FAILED'}"
