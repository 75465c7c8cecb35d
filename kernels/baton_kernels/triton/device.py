"""The card that the kernels run on, or Triton's interpreter in its place."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import triton

from baton_kernels.backend import BackendError

# float16 is no choice of the user's: it stands in for bfloat16 under the interpreter.
DTYPES = MappingProxyType({"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16})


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

    @property
    def place(self) -> torch.device:
        return torch.device("cuda" if self.is_card else "cpu")

    def check(self, dtype: str) -> None:
        """8-bit KV is coded with integer arithmetic, so every card has all its types."""
        if dtype == "bfloat16" and not self.is_card:
            raise BackendError("Triton's interpreter multiplies bfloat16 wrongly. Use --dtype float32.")
        if dtype == "bfloat16" and self.vendor == "cuda" and self.capability < 80:
            raise BackendError(f"The {self.name} cannot multiply bfloat16. Use --dtype float32.")

    def options(self, stages: int) -> dict[str, int]:
        """Multiply-adds that the compiler fused could differ between two kernels that must agree."""
        stages = min(stages, 2) if self.vendor == "hip" else stages  # it has 64 KiB of shared memory
        return {"num_warps": 4, "num_stages": stages, "enable_fp_fusion": False}

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, stages: int = 1, **constants: object
    ) -> None:
        kernel[grid](*arguments, **constants, **self.options(stages))
