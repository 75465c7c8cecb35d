"""One step on its way through the card. It is queued behind the step before it, so the card never waits."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.step import Ints, SamplingRow, StepResult
from baton_kernels.triton import sampler
from baton_kernels.triton.device import Device

_CARRIED_ROWS = 256  # in a program


@triton.jit(do_not_specialize=["rows"])
def _carry(
    tokens: tl.tensor, drawn: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < rows, 0)
    # A row whose logits were not finite drew -1. Its sequence has failed, but the token must be in the table.
    tl.store(tokens + row, tl.maximum(tl.load(drawn + ~token * STRIDE, token < 0, 0), 0), token < 0)


def carry_tokens(device: Device, tokens: Tensor, drawn: Tensor) -> None:
    """Replace each negative token `~n` with the one that an earlier step drew for its output `n`."""
    grid = (triton.cdiv(len(tokens), _CARRIED_ROWS),)
    device.launch(_carry, grid, tokens, drawn, len(tokens), STRIDE=drawn.stride(0), ROWS=_CARRIED_ROWS)


class TritonLaunch:
    """A step whose model has been queued on the card."""

    def __init__(self, device: Device, logits: Tensor, broken: Tensor, lengths: Ints, timeout: float) -> None:
        """The step marks in `broken` the rows whose KV is not finite. `lengths` are those of its chunks."""
        self.sampled: list[Tensor] = []  # the sampler's results on the card, of which the tokens are first
        self._device = device
        self._logits = logits
        self._broken = broken
        self._lengths = lengths
        self._timeout = timeout

    def sample(self, draws: Sequence[SamplingRow], indices: Ints) -> None:
        self._draws = draws
        self.sampled = sampler.draw(self._device, self._logits, draws, indices) if draws else []
        self._copies = self._device.fetch([self._broken, *self.sampled])

    def result(self) -> StepResult:
        broken, *sampled = self._copies.wait(self._timeout)
        picks = sampler.picks(self._draws, *sampled) if sampled else []
        ends = self._lengths.cumsum()
        return StepResult(
            picks, np.add.reduceat(broken[: ends[-1]], ends - self._lengths).astype(bool).tolist()
        )
