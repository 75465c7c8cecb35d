"""What a back end is asked to build, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk, Ints, SamplingRow, StepInputs, StepResult, noise_keys
from baton_kernels.weights import Dtype, Floats

if TYPE_CHECKING:
    from torch import Tensor

# Raise it with any change to a kernel or the sampler that can change a bit: it is part of the fingerprint.
REVISION = 3


class BackendError(Exception):
    """A back end cannot start. The message is for the user."""


class Ranks(Protocol):
    """The processes that run the shards of one graph. All of them make each call."""

    def all_gather(self, own: Floats, shares: Sequence[int], out: Floats) -> None:
        """As the op does."""

    def stack(self, own: "Tensor") -> "Tensor":
        """[rank, ...], of tensors of one shape. On a GPU it is queued like a kernel."""


@dataclass(frozen=True)
class Blueprint:
    graph: Graph  # not yet fused, and every weight has its encoding
    dtype: Dtype  # in which queries meet keys
    cache: CacheShape
    blocks: int
    max_rows: int  # in a step
    max_outputs: int
    folder: Path  # shared by the workers of a host
    threads: int | None = None
    isa: str | None = None  # the best instruction set there is, unless named
    ranks: Ranks | None = None  # if the graph is a shard
    eager: bool = False  # a GPU captures no CUDA graphs


class Launch(Protocol):
    """A step that has been handed to a runner."""

    def sample(self, draws: Sequence[SamplingRow], indices: Ints) -> None:
        """Say how each output row is sampled, and at which index of its sequence, which keys its noise."""

    def result(self) -> StepResult:
        """Wait for the step to end."""


class Runner(Protocol):
    """A model on a device, with its pool of blocks."""

    device: str  # instruction set or GPU
    arithmetic: str  # equal for the devices that give equal bits
    layout: str
    balanced_rows: int  # the batch size at which a step turns compute-bound
    is_asynchronous: bool  # whether the device computes while the host does something else

    def launch(self, inputs: StepInputs, earlier: Any = None) -> Launch:
        """Queue a step. On an asynchronous device, the `earlier` launch may still be running."""

    def run(self, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
        """Compute a step at once, with a draw for each output row, or none if only `logits` are wanted."""

    def logits(self, rows: int) -> Floats:
        """Return the logits of the last step's first output rows."""

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        """Copy whole entries of a table out of the pool, as [blocks, block bytes]."""

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        """Do the slow part of a write, on any thread. Return what puts the data in given blocks."""

    def prepare_blocks(self, unused: int) -> bool:
        """Do a little to make the blocks from `unused` on quick to use. Return whether there is more."""

    def on_idle(self) -> None:
        """Leave the device to other workers until the next step."""

    def is_contended(self) -> bool:
        """Whether another worker is busy on the same device."""


def run_at_once(runner: Runner, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
    """Implement `run` with `launch`. At index 0, a draw's noise follows from its own key."""
    launch = runner.launch(StepInputs.from_chunks(chunks))
    launch.sample(draws, np.zeros(len(draws), np.int64))
    return launch.result()


class BlockingLaunch:
    """A launch on a device that computes on the host's own thread: the whole step runs in `result`."""

    def __init__(self, runner: Runner, inputs: StepInputs) -> None:
        self._runner = runner
        self._inputs = inputs
        self._draws: list[SamplingRow] = []

    def sample(self, draws: Sequence[SamplingRow], indices: Ints) -> None:
        self._draws = list(draws)
        if any(draw.temperature for draw in draws):
            keys = noise_keys(draws, indices).tolist()
            self._draws = [draw._replace(key=key) for draw, key in zip(draws, keys, strict=True)]

    def result(self) -> StepResult:
        return self._runner.run(self._inputs.chunks(), self._draws)
