"""The CPU encoder: a whole step is one call without the GIL."""

from functools import partial

from baton_kernels import fusion
from baton_kernels.cpu import cores, self_test
from baton_kernels.cpu.encoder_lowering import EncoderLowering
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.weights import Floats


class CpuEncoder:
    def __init__(self, blueprint: EncoderBlueprint) -> None:
        self.device, self.arithmetic = self_test.choose(blueprint.isa, blueprint.dtype, None)
        pack = partial(map_packed, folder=blueprint.folder)
        self._lowered = EncoderLowering(fusion.fuse(blueprint.graph), blueprint, self.device, pack)
        self._slot = cores.share(self._lowered.program, blueprint.folder)

    def encode(self, inputs: EncoderInputs) -> Floats:
        try:
            return self._lowered.encode(inputs)
        finally:  # or the language model behind a vision tower would get half of the cores
            self._lowered.program.release_cores()
