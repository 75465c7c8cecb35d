"""The CPU encoder: a few sequences at a time go through the whole model, in one call without the GIL."""

from functools import partial

import numpy as np

from baton_kernels import fusion
from baton_kernels.cpu import cores, self_test
from baton_kernels.cpu.encoder_lowering import EncoderLowering
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.weights import Floats

# A step runs in parts of about this many rows for each thread, whose activations stay in the CPU's cache.
_ROWS_PER_THREAD = 384


def _parts(inputs: EncoderInputs, part_rows: int) -> list[EncoderInputs]:
    """Divide a step's sequences into parts of about equal size."""
    lengths, ids, hidden_states = inputs
    rows = int(lengths.sum())
    if (count := rows // part_rows) < 2:
        return [inputs]
    starts = lengths.cumsum() - lengths
    firsts = 1 + np.flatnonzero(np.diff(starts * count // rows))  # the sequences that begin a later part
    cuts = starts[firsts]
    given = [None] * (len(cuts) + 1) if hidden_states is None else np.split(hidden_states, cuts)
    return list(map(EncoderInputs, np.split(lengths, firsts), np.split(ids, cuts, axis=1), given))


class CpuEncoder:
    def __init__(self, blueprint: EncoderBlueprint) -> None:
        self.device, self.arithmetic = self_test.choose(blueprint.isa, blueprint.dtype, None)
        pack = partial(map_packed, folder=blueprint.folder)
        self._lowered = EncoderLowering(fusion.fuse(blueprint.graph), blueprint, self.device, pack)
        self._part_rows = _ROWS_PER_THREAD * self._lowered.threads
        self._slot = cores.share(self._lowered.program, blueprint.folder)

    def encode(self, inputs: EncoderInputs) -> Floats:
        try:
            return np.concatenate([self._lowered.encode(part) for part in _parts(inputs, self._part_rows)])
        finally:  # or the language model behind a vision tower would get half of the cores
            self._lowered.program.release_cores()
