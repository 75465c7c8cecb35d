"""One step on its way through the card."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from baton_kernels.step import Draw, StepResult
from baton_kernels.triton import sampler
from baton_kernels.triton.batch import Words
from baton_kernels.triton.device import Device


class Launch:
    def __init__(
        self,
        device: Device,
        words: Words,
        lengths: Sequence[int],
        forward: Callable[[Words], tuple[Tensor, Tensor]],
        patience: float,
    ) -> None:
        """`forward` launches the model, and returns the logits and each row's mark of broken KV."""
        self._device = device
        self._words = words
        self._starts = np.cumsum([0, *lengths])  # of the chunks' rows
        self._forward = forward
        self._patience = patience

    def start(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        self._words.put(rows, tokens)  # a step's words begin with its tokens
        self._logits, self._broken = self._forward(self._words)

    def draw(self, draws: Sequence[Draw]) -> None:
        self._draws = draws
        self._drawn = sampler.draw(self._device, self._logits, draws) if draws else []

    def result(self) -> StepResult:
        broken, *drawn = self._device.fetch([self._broken, *self._drawn], self._patience)
        picks = sampler.picks(self._logits, self._draws, *drawn) if drawn else []
        of_chunks = np.add.reduceat(broken[: self._starts[-1]], self._starts[:-1])
        return StepResult(picks, of_chunks.astype(bool).tolist())
