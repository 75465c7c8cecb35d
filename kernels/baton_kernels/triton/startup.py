"""What a language model's runner and an encoder both do when they start on a GPU."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from baton_kernels.triton.batch import Size, padded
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


def step_sizes(max_rows: int, pad: Callable[[int], int] = padded) -> list[int]:
    """List every padded row count that a step can have, largest first."""
    return sorted({pad(rows) for rows in range(1, max_rows + 1)}, reverse=True)


def arithmetic(device: Device, self_test_results: Sequence[bytes]) -> str:
    """Name a GPU's bits for the fingerprint. They depend on its architecture and on the compiler."""
    digest = hashlib.sha256(b"".join(self_test_results)).hexdigest()[:16]
    return f"{device.architecture}, Triton {triton.__version__}" + f", self-test {digest}" * bool(
        self_test_results
    )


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


def tiles_agree(
    sizes: Sequence[int], run: Callable[[int, bool], Tensor], real_rows: Callable[[int], int]
) -> bool:
    """Check that a step of each size gives the same bits as its `real_rows` do with the smallest tiles.

    `run` takes a size and whether to use the smallest tiles, and returns the step's `checksums`.
    """
    expected = {rows: run(rows, True) for rows in set(map(real_rows, sizes))}
    found = {size: run(size, False) for size in sizes}
    agree = all(torch.equal(found[size], expected[real_rows(size)]) for size in sizes)
    if not agree:
        logger.warning("On this card a tile's size changes the bits, so all steps use the smallest.")
    return agree


def capture(
    device: Device, sizes: Iterable[Size], step: Callable[[Size], None]
) -> dict[Size, Callable[[], object]]:
    """Capture a CUDA graph for each size. The largest comes first, so the others reuse its memory."""
    try:
        return {size: device.capture(partial(step, size)) for size in sizes}
    except RuntimeError as error:
        logger.warning("Steps will be slower, since CUDA graphs could not be captured: %s", error)
        return {}
