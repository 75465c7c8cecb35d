"""A step in flight on the GPU. It is queued behind the previous step, so the GPU never waits for the host."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.step import Ints, SamplingRow, StepResult
from baton_kernels.triton import sampler
from baton_kernels.triton.device import Device

_CARRIED_ROWS = 256  # per program


@triton.jit(do_not_specialize=["rows"])
def _carry(
    tokens: tl.tensor, sampled: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < rows, 0)
    # A row with non-finite logits sampled -1. Its sequence has failed, but the embedding needs a valid id.
    tl.store(tokens + row, tl.maximum(tl.load(sampled + ~token * STRIDE, token < 0, 0), 0), token < 0)


def carry_tokens(device: Device, tokens: Tensor, sampled: Tensor) -> None:
    """Replace each placeholder `~n` in `tokens` with the token that the previous step sampled for row `n`."""
    grid = (triton.cdiv(len(tokens), _CARRIED_ROWS),)
    device.launch(_carry, grid, tokens, sampled, len(tokens), STRIDE=sampled.stride(0), ROWS=_CARRIED_ROWS)


class TritonLaunch:
    """A step whose forward pass has been queued on the GPU."""

    def __init__(self, device: Device, logits: Tensor, broken: Tensor, lengths: Ints, timeout: float) -> None:
        """`broken` flags the rows whose KV is not finite, and `lengths` has each chunk's token count."""
        self.sampled: list[Tensor] = []  # the sampler's results on the GPU, with the token ids first
        self._device = device
        self._logits = logits
        self._broken = broken
        self._lengths = lengths
        self._timeout = timeout

    def sample(self, rows: Sequence[SamplingRow], indices: Ints) -> None:
        self._rows = rows
        self.sampled = sampler.draw(self._device, self._logits, rows, indices) if rows else []
        self._copies = self._device.fetch([self._broken, *self.sampled])

    def result(self) -> StepResult:
        broken, *sampled = self._copies.wait(self._timeout)
        tokens = sampler.read_results(self._rows, *sampled) if sampled else []
        ends = self._lengths.cumsum()
        is_broken = np.add.reduceat(broken[: ends[-1]], ends - self._lengths).astype(bool)
        return StepResult(tokens, is_broken.tolist())
