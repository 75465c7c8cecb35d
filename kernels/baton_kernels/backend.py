"""What a back end is asked to build, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk, Draw, StepResult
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
    most_rows: int  # in a step
    most_outputs: int
    folder: Path  # shared by the workers of a host
    threads: int | None = None
    isa: str | None = None  # the best instruction set there is, unless named
    ranks: Ranks | None = None  # if the graph is a shard
    eager: bool = False  # a GPU captures no CUDA graphs


class Runner(Protocol):
    """A model on a device, with its pool of blocks."""

    device: str  # instruction set or GPU
    arithmetic: str  # equal for the devices that give equal bits
    layout: str
    balanced_rows: int  # with about this many, a step's arithmetic takes as long as reading the weights

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        """Compute a step. There is a draw for each output row, or none if only `logits` are wanted."""

    def logits(self, rows: int) -> Floats:
        """Those of the last step's first output rows."""

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        """A copy of whole entries of a table: [blocks, block bytes]."""

    def write_blocks(self, blocks: Sequence[int], data: Bytes, table: int = 0) -> None: ...

    def prepare_blocks(self, unused: int) -> bool:
        """Do a little to make blocks from `unused` on quick to use. Returns whether there is more to do."""

    def rest(self) -> None:
        """Leave the device to others until the next step."""

    def contended(self) -> bool:
        """Whether another worker is busy on the same device."""


class Launch(Protocol):
    """`Runner.run` in stages, of which only the last waits for the device."""

    def start(self, earlier: Self | None, rows: Sequence[int], sources: Sequence[int]) -> None:
        """Queue the model behind `earlier`, which has been given its draws but may still be running.

        The device gives `rows` the tokens that `earlier` draws for its outputs `sources`.
        """

    def draw(self, draws: Sequence[Draw]) -> None: ...

    def result(self) -> StepResult: ...


@runtime_checkable
class Overlapping(Protocol):
    """A runner whose device computes while the host does something else."""

    def lay_out(self, chunks: Sequence[Chunk]) -> Launch: ...

    def stage(self, data: Bytes) -> Callable[[Sequence[int]], None]:
        """The slow part of `write_blocks`, for any thread. Returns what puts the data into given blocks."""
