"""The CPU runner: a whole step, sampling included, is one call without the GIL."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType

from baton_kernels import fusion
from baton_kernels.backend import AdapterPart, Blueprint, HostRunner, Ranks
from baton_kernels.cpu import _native, cores, memory, self_test
from baton_kernels.cpu.decoder_lowering import DecoderLowering
from baton_kernels.cpu.lowering import Gather
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.step import Chunk, SampledToken, SamplingRow, StepResult
from baton_kernels.weights import Floats

# In a virtual machine, the first touch of a prompt's blocks can take a third as long as computing them.
# So an idle worker touches the blocks for a prompt of this many tokens, within these bounds.
_PREFAULT_TOKENS, _PREFAULT_BYTES = 4096, (96 << 20, 512 << 20)
_PREFAULT_BYTES_PER_CALL = 2 << 20
_BALANCED_ROWS = MappingProxyType(
    {"avx512_bf16": 16, "avx512_amx": 10, "avx512": 10, "avx2": 5, "neon_i8mm": 4, "neon": 4}
)


def _to_sampled(native: Sequence["_native._Sampled"]) -> list[SampledToken | None]:
    return [SampledToken(*fields) if fields[0] >= 0 else None for fields in native]


def _all_gather(ranks: Ranks, gathers: Sequence[Gather], index: int, rows: int) -> None:
    own, shares, out, each = gathers[index]
    ranks.all_gather(own[: rows * each], shares, out[: rows * each])


class CpuRunner(HostRunner):
    layout = "panels-3"

    def __init__(self, blueprint: Blueprint) -> None:
        self.device, self.arithmetic = self_test.choose(blueprint.isa, blueprint.dtype, blueprint.cache.dtype)
        self.balanced_rows = _BALANCED_ROWS.get(self.device, 2)
        self._pool = memory.block_pool(blueprint.blocks, blueprint.cache.block_bytes)
        self._prepared = 0  # blocks below this id have been pre-faulted
        self._prompt_blocks = _PREFAULT_TOKENS // blueprint.cache.block_size
        pack = partial(map_packed, folder=blueprint.folder)
        self._lowered = DecoderLowering(
            fusion.fuse(fusion.fuse_lora(blueprint.graph)), blueprint, self._pool, self.device, pack
        )
        self._program = self._lowered.program
        if blueprint.ranks:
            self._program.all_gather = partial(_all_gather, blueprint.ranks, self._lowered.gathers)
        self._slot = cores.share(self._program, blueprint.folder)

    def run(self, chunks: Sequence[Chunk], sampling: Sequence[SamplingRow]) -> StepResult:
        hidden_input, hidden_output = self._lowered.hidden_input, self._lowered.hidden_output
        if hidden_input is not None:
            hidden_input[: len(self._hidden_states)] = self._hidden_states
        sampled, broken = self._program.run(chunks, sampling)
        if hidden_output is not None:
            hidden_output = hidden_output[: sum(chunk.outputs for chunk in chunks)].copy()
        return StepResult(_to_sampled(sampled), broken, hidden_output)

    def sample(self, logits: Floats, sampling: Sequence[SamplingRow]) -> list[SampledToken | None]:
        """Run only the sampler, on the given logits."""
        return _to_sampled(self._program.sample(_native.Rows(logits), sampling))

    def logits(self, rows: int) -> Floats:
        return self._lowered.logits[:rows].copy()

    def load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> None:
        self._lowered.adapters.load(slot, matrices)

    def prepare_blocks(self, unused: int) -> bool:
        block_bytes, first = self._pool.shape[1], max(self._prepared, unused)
        least, most = (size // block_bytes for size in _PREFAULT_BYTES)
        target = min(len(self._pool), unused + min(max(least, self._prompt_blocks), most))
        self._prepared = max(first, min(target, first + 1 + _PREFAULT_BYTES_PER_CALL // block_bytes))
        memory.touch(self._pool[first : self._prepared])
        return self._prepared < target

    def on_idle(self) -> None:
        self._program.release_cores()

    def is_contended(self) -> bool:
        return self._program.cores_contended()
