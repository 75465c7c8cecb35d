"""What a back end is asked to build, and what it gives back."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.ops import Floats, Model
from baton_kernels.step import Chunk, Draw, StepResult

# Raise it with any change to a kernel or the sampler that can change a bit: it is part of the fingerprint.
REVISION = 1


class BackendError(Exception):
    """A back end cannot start. The message is for the user."""


@dataclass(frozen=True)
class Rotation:
    """One rope regime. The first `2 * len(frequencies)` dimensions of a head turn, half against half."""

    frequencies: tuple[float, ...]  # each exact in float32
    factor: float = 1.0


@dataclass(frozen=True)
class Blueprint:
    model: Model
    weights_digest: str
    dtype: str
    cache: CacheShape
    blocks: int
    rotations: tuple[Rotation, ...]
    most_rows: int  # in a step
    most_outputs: int
    folder: Path  # shared by the workers of a host
    threads: int | None = None
    device: str | None = None  # the best there is, unless named
    group: int = 1  # query heads that share a KV head
    quantized: bool = False  # products take int8 weights; the embedding table stays in `dtype`


class Runner(Protocol):
    """A model on a device, with its pool of blocks."""

    device: str
    layout: str
    balanced_rows: int  # with about this many, a step's arithmetic takes as long as reading the weights

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        """Compute a step. There is a draw for each output row, or none if only `logits` are wanted."""

    def logits(self, rows: int) -> Floats:
        """Those of the last step's first output rows."""

    def read_blocks(self, blocks: Sequence[int]) -> Bytes:
        """A copy, [blocks, block bytes]."""

    def write_blocks(self, blocks: Sequence[int], data: Bytes) -> None: ...

    def prepare_blocks(self, unused: int) -> bool:
        """Do a little to make blocks from `unused` on quick to use. Returns whether there is more to do."""

    def rest(self) -> None:
        """Leave the device to others until the next step."""

    def contended(self) -> bool:
        """Whether another worker is busy on the same device."""


def build(backend: str, blueprint: Blueprint) -> Runner:
    # Imported here because all but `cpu` need torch, which costs seconds and hundreds of megabytes.
    if backend == "reference":
        from baton_kernels.reference.runner import ReferenceRunner

        return ReferenceRunner(blueprint)
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            raise BackendError("--backend triton needs the triton package, which exists for Linux only.")
        from baton_kernels.triton.runner import TritonRunner

        return TritonRunner(blueprint)
    from baton_kernels.cpu.runner import CpuRunner

    return CpuRunner(blueprint)
