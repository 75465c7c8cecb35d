"""The card that the kernels run on, or Triton's interpreter in its place."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.backend import BackendError

# float16 is no choice of the user's: it stands in for bfloat16 under the interpreter.
DTYPES = MappingProxyType({"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16})

_POLL_SECONDS = 2e-5


def await_event(event: torch.cuda.Event, timeout: float) -> None:
    """Polls for so many seconds, and then sleeps until the event.

    A worker whose thread uses no processor time is taken for hung. So a card that is overdue shows as one.
    """
    deadline = time.monotonic() + timeout
    while not event.query() and time.monotonic() < deadline:  # type: ignore[no-untyped-call]
        time.sleep(_POLL_SECONDS)
    event.synchronize()


@dataclass(frozen=True)
class Copies:
    """Tensors on their way from the card to the host."""

    tensors: list[Tensor]
    done: torch.cuda.Event | None = None

    def wait(self, timeout: float) -> list[NDArray[Any]]:
        """The card counts as overdue after `timeout` seconds."""
        if self.done:
            await_event(self.done, timeout)
        return [each.numpy() for each in self.tensors]


@dataclass(frozen=True)
class Device:
    vendor: str  # "cuda", "hip" or "interpreter"
    name: str
    capability: int = 0  # NVIDIA's, such as 90

    @classmethod
    def find(cls) -> "Device":
        if triton.knobs.runtime.interpret:
            return cls("interpreter", "interpreter")
        if not torch.cuda.is_available():
            raise BackendError(
                f"--backend triton needs a GPU, and torch {torch.__version__} finds none. Install torch's "
                "CUDA or ROCm build, or use --backend cpu. TRITON_INTERPRET=1 runs the kernels without a GPU."
            )
        major, minor = torch.cuda.get_device_capability()
        return cls("hip" if torch.version.hip else "cuda", torch.cuda.get_device_name(), 10 * major + minor)

    @property
    def is_card(self) -> bool:
        return self.vendor != "interpreter"

    @cached_property
    def place(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.is_card else torch.device("cpu")

    @property
    def converts_fp8(self) -> bool:
        return self.vendor == "cuda" and self.capability >= 89

    @property
    def has_large_tiles(self) -> bool:
        """They take more shared memory than AMD's cards and NVIDIA's smaller ones have."""
        return self.vendor == "interpreter" or (
            self.vendor == "cuda" and self.capability in (80, 90, 100, 103)
        )

    def check(self, dtype: str) -> None:
        """8-bit KV is coded with integer arithmetic, so every card has all its types."""
        if dtype == "bfloat16" and self.vendor == "interpreter":
            raise BackendError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float32.")
        if dtype == "bfloat16" and self.vendor == "cuda" and self.capability < 80:
            raise BackendError(f"The {self.name} cannot multiply bfloat16. Use --dtype float32.")

    def options(self, warps: int, stages: int) -> dict[str, int]:
        """Multiply-adds that the compiler fused could differ between two kernels that must agree."""
        stages = min(stages, 2) if self.vendor == "hip" else stages  # it has 64 KiB of shared memory
        return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, warps: int = 4, stages: int = 1,
        **constants: object,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):  # the interpreter computes with numpy, in masked lanes too
            kernel[grid](*arguments, **constants, **self.options(warps, stages))

    def staged(self, values: NDArray[Any]) -> Tensor:
        """On the host, from where a copy waits for nothing."""
        return torch.from_numpy(values).pin_memory() if self.is_card else torch.from_numpy(values)

    def send(self, values: NDArray[Any]) -> Tensor:
        return self.staged(values).to(self.place, non_blocking=True)

    def fetch(self, tensors: list[Tensor]) -> Copies:
        """Queue copies to the host behind all that was launched. Later launches may overwrite the tensors."""
        copies = [each.to("cpu", non_blocking=True, copy=True) for each in tensors]
        if not self.is_card:
            return Copies(copies)
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        done.record()
        return Copies(copies, done)

    @property
    def captures(self) -> bool:
        return self.is_card

    @cached_property
    def _graph_memory(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def capture(self, launches: Callable[[], object]) -> Callable[[], object]:
        """Returns what replays them. All graphs share their memory."""
        graph = torch.cuda.CUDAGraph()
        # Another thread may be copying blocks meanwhile.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            launches()
        return graph.replay
