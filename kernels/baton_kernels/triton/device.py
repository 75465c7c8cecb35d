"""The GPU that the kernels run on, or Triton's interpreter in its place."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.backend import BackendError

# Users cannot choose float16. It stands in for bfloat16 under the interpreter.
DTYPES = MappingProxyType({"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16})

OnStream = Callable[[], AbstractContextManager[object]]

_POLL_SECONDS = 2e-5
_MAX_PDL_ROWS = 64


def await_event(event: torch.cuda.Event, timeout: float) -> None:
    """Poll an event for `timeout` seconds, and then block on it.

    The watchdog treats a thread that uses no CPU time as hung, so blocking is what exposes an overdue GPU.
    """
    deadline = time.monotonic() + timeout
    while not event.query() and time.monotonic() < deadline:  # type: ignore[no-untyped-call]
        time.sleep(_POLL_SECONDS)
    event.synchronize()


@dataclass(frozen=True)
class Copies:
    """Asynchronous copies of tensors from the GPU to the host."""

    tensors: list[Tensor]
    done: torch.cuda.Event | None = None

    def wait(self, timeout: float) -> list[NDArray[Any]]:
        """Wait for the copies. The GPU counts as overdue after `timeout` seconds."""
        if self.done:
            await_event(self.done, timeout)
        return [tensor.numpy() for tensor in self.tensors]


@dataclass(frozen=True)
class Device:
    vendor: str  # "cuda", "hip" or "interpreter"
    name: str
    capability: int = 0  # NVIDIA's compute capability, such as 90
    multiprocessors: int = 2
    shared_bytes: int = 227 << 10  # the most shared memory that a program may have
    compiles_only: bool = False
    allows_pdl: bool = True

    @classmethod
    def find(cls) -> "Device":
        if triton.knobs.runtime.interpret:
            return cls("interpreter", "interpreter")
        if not torch.cuda.is_available():
            raise BackendError(
                f"--backend triton needs a GPU, and torch {torch.__version__} finds none. Install torch's "
                "CUDA or ROCm build, or use --backend cpu. TRITON_INTERPRET=1 runs the kernels without a GPU."
            )
        card = torch.cuda.get_device_properties(None)
        vendor, capability = "hip" if torch.version.hip else "cuda", 10 * card.major + card.minor
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(vendor, card.name, capability, card.multi_processor_count, limits["max_shared_mem"])

    @property
    def is_card(self) -> bool:
        return self.vendor != "interpreter"

    @property
    def runs_self_test(self) -> bool:
        """The self-test looks for compiler bugs, and the interpreter has no compiler."""
        return self.is_card

    @property
    def architecture(self) -> str:
        return f"{self.vendor} {self.capability / 10}" if self.capability else self.vendor

    @cached_property
    def place(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.is_card else torch.device("cpu")

    @property
    def features(self) -> dict[str, bool]:
        """The constants that `launch` passes to any kernel that has an argument of that name."""
        return {
            "PTX": self.vendor == "cuda" and self.capability >= 80,  # inline PTX may be used
            "PDL": self.vendor == "cuda" and self.capability >= 90 and self.allows_pdl,
        }

    @property
    def is_hopper(self) -> bool:
        """Whether to use Hopper's tiles. The interpreter does too, so that the tests cover them."""
        return self.vendor == "interpreter" or (self.vendor == "cuda" and self.capability == 90)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether tensor cores keep their accumulators outside the registers, as on a B200."""
        return self.vendor == "cuda" and self.capability in (100, 103)

    @property
    def has_descriptors(self) -> bool:
        """Whether tiles are best loaded through tensor descriptors (TMA)."""
        return self.is_hopper or self.has_tensor_memory

    def for_step(self, rows: int) -> "Device":
        """Turn PDL off for a large step. It gains nothing there, and spreads programs unevenly over SMs."""
        return replace(self, allows_pdl=False) if self.is_card and rows > _MAX_PDL_ROWS else self

    def check(self, dtype: str) -> None:
        """Refuse a dtype that this device cannot multiply. Every device supports every 8-bit KV type."""
        if dtype == "bfloat16" and self.vendor == "interpreter":
            raise BackendError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float32.")
        if dtype == "bfloat16" and self.vendor == "cuda" and self.capability < 80:
            raise BackendError(f"The {self.name} cannot multiply bfloat16. Use --dtype float32.")

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, warps: int = 4, stages: int = 1,
        pdl: bool = True, **constants: object,
    ) -> None:  # fmt: skip
        """Launch a kernel, with PDL if it has a `PDL` argument and `pdl` is true."""
        features = {name: value for name, value in self.features.items() if name in kernel.arg_names}
        stages = min(stages, 2) if self.vendor == "hip" else stages  # AMD has 64 KiB of shared memory
        # The compiler could fuse multiply-adds differently in two kernels whose bits must agree.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        options |= {"launch_pdl": True} if pdl and features.get("PDL") else {}
        self.run(kernel, grid, *arguments, **constants, **features, **options)

    def run(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        with np.errstate(all="ignore"):  # the interpreter computes with numpy, in masked lanes too
            kernel.run(*arguments, grid=grid, warmup=self.compiles_only, **named)

    @contextmanager
    def compiling(self) -> Iterator["Device"]:
        """Yield a copy of this device whose launches only compile their kernels, in parallel."""
        with ThreadPoolExecutor(os.cpu_count()) as threads, triton.AsyncCompileMode(threads):
            yield replace(self, compiles_only=True)

    def own_stream(self) -> OnStream:
        """Make a CUDA stream. Return a function whose context queues the calling thread's work on it."""
        if not self.is_card:
            return nullcontext
        return partial(torch.cuda.stream, torch.cuda.Stream(self.place))  # type: ignore[no-untyped-call]

    def current_stream(self) -> OnStream:
        """Return such a function for this thread's stream. Other threads start on the default stream."""
        if not self.is_card:
            return nullcontext
        return partial(torch.cuda.stream, torch.cuda.current_stream(self.place))

    def staged(self, values: NDArray[Any]) -> Tensor:
        """Put values in pinned host memory, from which a copy to the GPU is asynchronous."""
        return torch.from_numpy(values).pin_memory() if self.is_card else torch.from_numpy(values)

    def send(self, values: NDArray[Any]) -> Tensor:
        return self.staged(values).to(self.place, non_blocking=True)

    def fetch(self, tensors: list[Tensor]) -> Copies:
        """Queue copies to the host after all earlier launches. Later ones may overwrite the tensors."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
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
        """Capture launches in a CUDA graph, and return its replay. All graphs share one memory pool."""
        graph = torch.cuda.CUDAGraph()
        # Another thread may be copying blocks meanwhile.
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            launches()
        return graph.replay
