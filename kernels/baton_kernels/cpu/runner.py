"""Gives a recorded model its memory, and replays it in one native call a step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from baton_kernels.backend import BackendError, Blueprint
from baton_kernels.cache import Bytes
from baton_kernels.cpu import _native, cores, memory
from baton_kernels.cpu.packing import LAYOUT, PANEL, Packing
from baton_kernels.cpu.recorder import Call, Recorder, Value
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.ops import Floats, Norm, Weight
from baton_kernels.step import Chunk, Draw, Pick, StepResult

# In a virtual machine, the first touch of a prompt's blocks can take a third as long as computing them.
_READY_BYTES, _PREPARED_AT_ONCE = 96 << 20, 2 << 20
_BALANCED_ROWS = MappingProxyType({"avx512_bf16": 16, "avx512": 10, "avx2": 5, "neon": 4})


def _instruction_set(wanted: str | None) -> str:
    available = _native.instruction_sets()
    if wanted is not None and wanted not in available:
        raise BackendError(f"This processor cannot run --cpu-isa {wanted}. It has: {', '.join(available)}.")
    return wanted or available[0]


def _assign_buffers(calls: Sequence[Call], blueprint: Blueprint) -> dict[Value, Floats]:
    """A buffer is used again once its value has been read for the last time, so that few stay in cache."""
    last_use = {leaf: call for call in calls for leaf in call.leaves() if isinstance(leaf, Value)}
    buffers: dict[Value, Floats] = {}
    spare: defaultdict[tuple[int, bool], list[Floats]] = defaultdict(list)
    for call in calls:
        values = list(dict.fromkeys(leaf for leaf in call.leaves() if isinstance(leaf, Value)))
        for value in values:
            if value in buffers:
                continue
            if reusable := spare[value.width, value.outputs_only]:
                buffers[value] = reusable.pop()
                continue
            rows = blueprint.most_outputs if value.outputs_only else blueprint.most_rows
            stride = (-(-value.width // (2 * PANEL)) | 1) * 2 * PANEL  # odd, to spread rows over cache sets
            buffers[value] = (
                memory.zeros(rows * stride * 4).view(np.float32).reshape(rows, -1)[:, : value.width]
            )
        for value in values:
            if last_use[value] is call:
                spare[value.width, value.outputs_only].append(buffers[value])
    return buffers


def _picks(native: Sequence[tuple[int, float, tuple[tuple[int, float], ...]]]) -> list[Pick | None]:
    return [Pick(*pick) if pick[0] >= 0 else None for pick in native]


class CpuRunner:
    def __init__(self, blueprint: Blueprint) -> None:
        self.device = _instruction_set(blueprint.device)
        self.layout = LAYOUT
        self.balanced_rows = _BALANCED_ROWS.get(self.device, 2)
        recorder = Recorder(blueprint)
        logits = blueprint.model(recorder)
        packings = [leaf for call in recorder.calls for leaf in call.leaves() if isinstance(leaf, Packing)]

        # The native program points into all of these.
        self._packed = map_packed(list(dict.fromkeys(packings)), blueprint.weights_digest, blueprint.folder)
        self._buffers = _assign_buffers(recorder.calls, blueprint)
        self._vectors: list[Floats] = []
        self._pool = memory.block_pool(blueprint.blocks, blueprint.cache.block_bytes)
        self._prepared = 0  # blocks below this have their memory
        self._slot = cores.take_slot(blueprint.folder)
        self._logits = self._buffers[logits]

        shape = blueprint.cache
        types = (_native.Type[shape.dtype], _native.Type[blueprint.dtype])
        cache = _native.Cache(
            self._pool, *types, shape.layers, shape.block_size, shape.heads, shape.head_size
        )
        threads = blueprint.threads or cores.default_threads()
        self._program = _native.Program(
            self.device, cache, blueprint.most_rows, blueprint.most_outputs, threads
        )
        for call in recorder.calls:
            getattr(self._program, call.method)(*map(self._bind, call.arguments))
        if self._slot is not None:
            allowed = cores.allowed_cores()
            mask = sum({1 << core % 64 for core in allowed})
            self._program.share_cores(self._slot.table, self._slot.index, mask, len(allowed))

    def _bind(self, argument: object) -> object:
        match argument:
            case Value():
                return _native.Rows(self._buffers[argument])
            case Packing(dtype=dtype, outputs=outputs, inputs=inputs, gated=gated):
                packed, dot_product = self._packed[argument], _native.has_dot_product(self.device)
                return _native.Matrix(packed, _native.Type[dtype], outputs, inputs, gated, dot_product)
            case Norm(weight, eps):
                return _native.Norm(self._vector(weight), eps)
            case Weight():
                return self._vector(argument)
            case list():
                return [self._bind(item) for item in argument]
        return argument

    def _vector(self, weight: Weight) -> Floats:
        self._vectors.append(np.ascontiguousarray(weight.read()))
        return self._vectors[-1]

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        picks, broken = self._program.run(chunks, draws)
        return StepResult(_picks(picks), broken)

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[Pick | None]:
        """The sampler alone, on logits from anywhere."""
        return _picks(self._program.sample(_native.Rows(logits), draws))

    def logits(self, rows: int) -> Floats:
        return self._logits[:rows].copy()

    def read_blocks(self, blocks: Sequence[int]) -> Bytes:
        return self._pool[list(blocks)]

    def write_blocks(self, blocks: Sequence[int], data: Bytes) -> None:
        self._pool[list(blocks)] = data

    def prepare_blocks(self, unused: int) -> bool:
        block_bytes, first = self._pool.shape[1], max(self._prepared, unused)
        goal = min(len(self._pool), unused + _READY_BYTES // block_bytes)
        self._prepared = max(first, min(goal, first + 1 + _PREPARED_AT_ONCE // block_bytes))
        memory.touch(self._pool[first : self._prepared])
        return self._prepared < goal

    def rest(self) -> None:
        self._program.release_cores()

    def contended(self) -> bool:
        return self._program.cores_contended()

    def profile(self) -> Counter[str]:
        """Microseconds spent in each kind of op so far."""
        spent: Counter[str] = Counter()
        for kind, seconds in self._program.profile():
            spent[kind] += round(seconds * 1e6)
        return spent
