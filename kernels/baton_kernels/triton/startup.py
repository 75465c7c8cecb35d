"""What a language model's runner and an encoder both do when they start on a GPU."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self

import torch
import triton
from torch import Tensor

from baton_kernels import ops
from baton_kernels.backend import BackendError
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.triton.batch import StepSize
from baton_kernels.triton.device import Device
from baton_kernels.triton.self_test import Compute

logger = logging.getLogger(__name__)

MIN_TIMEOUT = 10.0  # seconds
_SLOWEST_CARD = 1e11  # multiplications per second


class Timeouts(NamedTuple):
    """Upper bounds on a step's multiplications, from which its timeout follows."""

    per_row: int
    per_key: int  # that a row attends to

    @classmethod
    def of(cls, graph: Graph) -> Self:
        attention = (node for node in graph.nodes if isinstance(node, ops.Attention | ops.SelfAttention))
        return cls(2 * graph.weight_bytes(), sum(node.x.width + node.width for node in attention))

    def seconds(self, rows: int, longest: int) -> float:
        """Return the time after which a step is overdue even on the slowest GPU."""
        return MIN_TIMEOUT + rows * (self.per_row + longest * self.per_key) / _SLOWEST_CARD


@contextmanager
def explaining_a_full_card(device: Device, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise BackendError(f"The {device.name} is full. {advice}") from None


def _arithmetic(device: Device, self_test_results: Sequence[bytes]) -> str:
    """Name a GPU's bits for the fingerprint. They depend on its architecture and on the compiler."""
    name = f"{device.architecture}, Triton {triton.__version__}"
    digest = hashlib.sha256(b"".join(self_test_results)).hexdigest()[:16]
    return f"{name}, self-test {digest}" if self_test_results else name


def checksums(graph: Graph, compute: Compute, rows: int, outputs: int) -> Tensor:
    """Run a step, and checksum every node's real rows. In the last node, rounding hides most differences."""
    sums = []

    def compute_and_sum(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        value = compute(node, values)
        sums.append(
            value[: outputs if node in graph.per_output else rows].contiguous().view(torch.int16).sum()
        )
        return value

    graph.evaluate_all(compute_and_sum)
    return torch.stack(sums)


class DeviceRunner(ABC):
    """The base of a language model's runner and of an encoder. `_start` takes either through its start."""

    def __init__(self, device: Device | None, dtype: str) -> None:
        self._device = device or Device.find()
        self._device.check(dtype)
        self.device = self._device.name
        self.one_tile = False
        self._graphs: dict[StepSize, Callable[[], object]] = {}

    def _start(self, max_rows: int, eager: bool) -> None:
        """Compile the kernels, check them against the reference and each other, and capture CUDA graphs."""
        device = self._device
        if device.is_card:
            with device.compiling() as compiler:
                self._compile(compiler, self._sizes(max_rows))
        self.arithmetic = _arithmetic(device, self._self_test() if device.runs_self_test else [])
        self._warm_up()
        if device.vendor == "interpreter" and not device.captures:
            return
        if not self._tiles_agree(self._sizes(max_rows)):
            logger.warning("On this card a tile's size changes the bits, so all steps use the smallest.")
            self.one_tile = True
        if device.captures and not eager:
            self._capture(self._sizes(max_rows))

    def _sizes(self, max_rows: int) -> list[StepSize]:
        """List every size that a step can have, largest first."""
        return sorted(set(map(self._size, range(1, max_rows + 1))), reverse=True)

    def _tiles_agree(self, sizes: Sequence[StepSize]) -> bool:
        """Whether a trial step of each size gives the bits that its rows have with the smallest tiles."""
        expected = {
            rows: self._checksums(self._size(rows)._replace(one_tile=True))
            for rows in set(map(self._trial_rows, sizes))
        }
        found = {size: self._checksums(size) for size in sizes}
        return all(torch.equal(found[size], expected[self._trial_rows(size)]) for size in sizes)

    def _capture(self, sizes: Sequence[StepSize]) -> None:
        """Capture a CUDA graph for each size. The largest comes first, so the others reuse its memory."""
        try:
            self._graphs = {size: self._device.capture(partial(self._graph_step, size)) for size in sizes}
        except RuntimeError as error:
            logger.warning("Steps will be slower, since CUDA graphs could not be captured: %s", error)

    @abstractmethod
    def _size(self, rows: int) -> StepSize:
        """Pad a step to its size."""

    @abstractmethod
    def _compile(self, compiler: Device, sizes: Sequence[StepSize]) -> None:
        """Walk through a step of each size without running it, to load weights and compile kernels."""

    @abstractmethod
    def _self_test(self) -> list[bytes]:
        """Check the kernels against the reference, and return their results."""

    @abstractmethod
    def _warm_up(self) -> None:
        """Run each kind of launch once. Under the interpreter, this is what reads the weights."""

    @abstractmethod
    def _trial_rows(self, size: StepSize) -> int:
        """Count the rows that are not padding in the step that `_checksums` runs."""

    @abstractmethod
    def _checksums(self, size: StepSize) -> Tensor:
        """Run a trial step that is padded to at least this size, and return its `checksums`."""

    @abstractmethod
    def _graph_step(self, size: StepSize) -> None:
        """Launch a step that reads and writes only fixed buffers, so that a CUDA graph can replay it."""
