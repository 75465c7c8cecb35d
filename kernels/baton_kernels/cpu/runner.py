"""The native back end's runner: a whole step, sampling included, is one call without the GIL."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType

from baton_kernels import fusion
from baton_kernels.backend import BackendError, BlockingLaunch, Blueprint, Ranks
from baton_kernels.cache import Bytes
from baton_kernels.cpu import _native, cores, memory, self_test
from baton_kernels.cpu.lowering import Gather, Lowering
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.step import Chunk, SampledToken, SamplingRow, StepInputs, StepResult
from baton_kernels.weights import Floats

# In a virtual machine, the first touch of a prompt's blocks can take a third as long as computing them.
_READY_BYTES, _PREPARED_AT_ONCE = 96 << 20, 2 << 20
_BALANCED_ROWS = MappingProxyType({"avx512_bf16": 16, "avx512": 10, "avx2": 5, "neon": 4})


def _instruction_sets(wanted: str | None) -> list[str]:
    """From the wanted one down."""
    available = _native.instruction_sets()
    if wanted is not None and wanted not in available:
        raise BackendError(f"This processor cannot run --cpu-isa {wanted}. It has: {', '.join(available)}.")
    return available[available.index(wanted) if wanted else 0 :]


def _picks(
    native: Sequence[tuple[int, float, tuple[tuple[int, float], ...], int]],
) -> list[SampledToken | None]:
    return [SampledToken(*pick) if pick[0] >= 0 else None for pick in native]


def _all_gather(ranks: Ranks, gathers: Sequence[Gather], index: int, rows: int) -> None:
    own, shares, out, each = gathers[index]
    ranks.all_gather(own[: rows * each], shares, out[: rows * each])


class CpuRunner:
    is_asynchronous = False
    layout = "panels-2"

    def __init__(self, blueprint: Blueprint) -> None:
        isas = _instruction_sets(blueprint.isa)
        self.device, self.arithmetic = self_test.choose(isas, blueprint.dtype, blueprint.cache.dtype)
        self.balanced_rows = _BALANCED_ROWS.get(self.device, 2)
        self._pool = memory.block_pool(blueprint.blocks, blueprint.cache.block_bytes)
        self._prepared = 0  # blocks below this have their memory
        pack = partial(map_packed, folder=blueprint.folder)
        self._lowered = Lowering(fusion.fuse(blueprint.graph), blueprint, self._pool, self.device, pack)
        self._program = self._lowered.program
        if blueprint.ranks:
            self._program.all_gather = partial(_all_gather, blueprint.ranks, self._lowered.gathers)
        self._slot = cores.take_slot(blueprint.folder)
        if self._slot is not None:
            self._program.share_cores(self._slot.table, self._slot.index, list(cores.allowed_cores()))

    def launch(self, inputs: StepInputs, earlier: None = None) -> BlockingLaunch:
        return BlockingLaunch(self, inputs)

    def run(self, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
        picks, broken = self._program.run(chunks, draws)
        return StepResult(_picks(picks), broken)

    def sample(self, logits: Floats, draws: Sequence[SamplingRow]) -> list[SampledToken | None]:
        """The sampler alone, on logits from anywhere."""
        return _picks(self._program.sample(_native.Rows(logits), draws))

    def logits(self, rows: int) -> Floats:
        return self._lowered.logits[:rows].copy()

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        return self._pool[list(blocks)]

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        def write(blocks: Sequence[int]) -> None:
            self._pool[list(blocks)] = data

        return write

    def prepare_blocks(self, unused: int) -> bool:
        block_bytes, first = self._pool.shape[1], max(self._prepared, unused)
        goal = min(len(self._pool), unused + _READY_BYTES // block_bytes)
        self._prepared = max(first, min(goal, first + 1 + _PREPARED_AT_ONCE // block_bytes))
        memory.touch(self._pool[first : self._prepared])
        return self._prepared < goal

    def on_idle(self) -> None:
        self._program.release_cores()

    def is_contended(self) -> bool:
        return self._program.cores_contended()

    def profile(self) -> Counter[str]:
        """Microseconds spent in each kind of op so far."""
        spent: Counter[str] = Counter()
        kinds = [*(type(op).__name__ for op in self._lowered.ops), "Sampling"]
        for kind, seconds in zip(kinds, self._program.profile(), strict=True):
            spent[kind] += round(seconds * 1e6)
        return spent
