"""The interface between the engine and a back end: a `Blueprint` goes in, and a `Runner` comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk, Ints, SamplingRow, StepInputs, StepResult, noise_keys
from baton_kernels.weights import Dtype, Floats

if TYPE_CHECKING:
    from torch import Tensor

# Raise it with any change to a kernel or the sampler that can change a bit: it is part of the fingerprint.
REVISION = 5


class BackendError(Exception):
    """A back end cannot start. The message is for the user."""


class Ranks(Protocol):
    """The collectives of tensor parallelism. Every rank must make each call."""

    def all_gather(self, own: Floats, shares: Sequence[int], out: Floats) -> None:
        """Concatenate the first `shares[rank]` columns of each rank's `own` into `out`."""

    def stack(self, own: "Tensor") -> "Tensor":
        """Stack every rank's tensor along a new first axis. On a GPU this is queued like a kernel."""


@dataclass(frozen=True)
class Blueprint:
    """Everything that a back end needs to build a runner."""

    graph: Graph  # not yet fused, and every weight has its encoding
    dtype: Dtype  # of attention's arithmetic
    cache: CacheShape
    blocks: int  # in the KV pool
    max_rows: int  # tokens in a step
    max_outputs: int  # rows of logits in a step
    folder: Path  # the cache folder, which the workers of a host share
    threads: int | None = None
    isa: str | None = None  # None picks the fastest instruction set
    ranks: Ranks | None = None  # set if the graph is one rank's shard
    eager: bool = False  # if true, a GPU captures no CUDA graphs
    adapter_slots: int = 0  # the LoRA adapters that it holds at once, if the graph has `Lora` ops


class LowRank(NamedTuple):
    """An adapter's matrices for one `Lora` op, whole on every rank. `b` includes the adapter's scaling."""

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]


class Replacement(NamedTuple):
    """The rows of a weight that an adapter brings for one `Replaced` op, whole on every rank."""

    ids: Ints  # ascending. A vector is row 0
    rows: Floats


AdapterPart = LowRank | Replacement


class Launch(Protocol):
    """A step that has been handed to a runner."""

    def sample(self, sampling: Sequence[SamplingRow], indices: Ints) -> None:
        """Say how each output row is sampled, and at which index of its sequence, which keys its noise."""

    def result(self) -> StepResult:
        """Wait for the step to end."""


class Runner(Protocol):
    """A model on a device, with its pool of blocks."""

    device: str  # instruction set or GPU
    arithmetic: str  # equal for the devices that give equal bits
    layout: str  # names the byte order inside a KV block
    balanced_rows: int  # the batch size at which a step turns compute-bound
    is_asynchronous: bool  # whether the device computes while the host does something else

    def launch(self, inputs: StepInputs, earlier: Any = None) -> Launch:
        """Queue a step. On an asynchronous device, the `earlier` launch may still be running."""

    def run(self, chunks: Sequence[Chunk], sampling: Sequence[SamplingRow]) -> StepResult:
        """Run a step and wait for it. `sampling` has a row for each output, or none for `logits` alone."""

    def logits(self, rows: int) -> Floats:
        """Return the logits of the last step's first output rows."""

    def load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> None:
        """Replace a slot's adapter, for the steps launched from now on. The keys are the ops' targets.

        An op whose target is missing leaves this slot's rows as they are.
        """

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        """Copy whole entries of a table out of the pool, as [blocks, block bytes]."""

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        """Do the slow part of a KV write, on any thread. Return a function that finishes it, given blocks."""

    def prepare_blocks(self, unused: int) -> bool:
        """Pre-fault a few of the never-used blocks, which start at `unused`. Return whether more remain."""

    def on_idle(self) -> None:
        """Leave the device to other workers until the next step."""

    def is_contended(self) -> bool:
        """Return whether another worker is busy on the same device."""


def run_at_once(runner: Runner, chunks: Sequence[Chunk], sampling: Sequence[SamplingRow]) -> StepResult:
    """Implement `run` with `launch`. At index 0, a row's noise follows from its own key."""
    launch = runner.launch(StepInputs.from_chunks(chunks))
    launch.sample(sampling, np.zeros(len(sampling), np.int64))
    return launch.result()


class BlockingLaunch:
    """A launch on a device that computes on the host's own thread: the whole step runs in `result`."""

    def __init__(self, runner: Runner, inputs: StepInputs) -> None:
        self._runner = runner
        self._inputs = inputs
        self._sampling: list[SamplingRow] = []

    def sample(self, sampling: Sequence[SamplingRow], indices: Ints) -> None:
        self._sampling = list(sampling)
        if any(row.temperature for row in sampling):
            keys = noise_keys(sampling, indices).tolist()
            self._sampling = [row._replace(key=key) for row, key in zip(sampling, keys, strict=True)]

    def result(self) -> StepResult:
        return self._runner.run(self._inputs.chunks(), self._sampling)


class HostRunner(Runner):
    """The base of runners that compute on the calling thread, over a pool in host memory."""

    is_asynchronous = False
    _pool: Bytes  # [blocks, block bytes]
    _hidden_states: Sequence[Floats] = ()  # of the step that was launched last

    def launch(self, inputs: StepInputs, earlier: None = None) -> BlockingLaunch:
        self._hidden_states = inputs.hidden_states
        return BlockingLaunch(self, inputs)

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        return self._pool[list(blocks)]

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        def write(blocks: Sequence[int]) -> None:
            self._pool[list(blocks)] = data

        return write
