"""One step on its way through the card. It is queued behind the step before it, so the card never waits."""

from collections.abc import Callable, Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.step import Draw, StepResult
from baton_kernels.triton import sampler
from baton_kernels.triton.batch import Words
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


class Launch:
    def __init__(
        self,
        device: Device,
        words: Words,
        lengths: Sequence[int],
        forward: Callable[[Words, Tensor | None], tuple[Tensor, Tensor]],
        timeout: float,
    ) -> None:
        """`forward` launches the model, and returns the logits and each row's mark of broken KV."""
        self._device = device
        self._words = words
        self._first_rows = np.cumsum([0, *lengths])
        self._forward = forward
        self._timeout = timeout
        self._drawn: list[Tensor] = []

    def start(
        self, earlier: "Launch | None" = None, rows: Sequence[int] = (), sources: Sequence[int] = ()
    ) -> None:
        self._words.put(rows, ~np.array(sources, np.int32))  # a step's words begin with its tokens
        drawn = earlier._drawn[0] if earlier and len(rows) else None
        self._logits, self._broken = self._forward(self._words, drawn)

    def draw(self, draws: Sequence[Draw]) -> None:
        self._draws = draws
        self._drawn = sampler.draw(self._device, self._logits, draws) if draws else []
        self._copies = self._device.fetch([self._broken, *self._drawn])

    def result(self) -> StepResult:
        broken, *drawn = self._copies.wait(self._timeout)
        picks = sampler.picks(self._draws, *drawn) if drawn else []
        of_chunks = np.add.reduceat(broken[: self._first_rows[-1]], self._first_rows[:-1])
        return StepResult(picks, of_chunks.astype(bool).tolist())
