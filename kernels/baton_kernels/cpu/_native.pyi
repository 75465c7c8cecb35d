"""The bindings in kernels/csrc/module.cpp. ops.h and program.h document each struct."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

from baton_kernels.cache import Bytes
from baton_kernels.step import Chunk, Ints, SamplingRow
from baton_kernels.weights import Floats

CLAIM_BYTES: int
_Sampled: TypeAlias = tuple[int, float, tuple[tuple[int, float], ...], int]

def instruction_sets() -> list[str]: ...
def has_dot_product(isa: str, /) -> bool: ...
def search(
    isa: str, values: Floats, importance: Floats, levels: Sequence[int], codes: Bytes, scales: Floats,
    block_scales: Floats, /,
) -> None: ...  # fmt: skip

class Type(enum.Enum):
    float32 = ...
    bfloat16 = ...
    int8 = ...
    fp8_e4m3 = ...
    fp8_e5m2 = ...
    grouped = ...

class Number(enum.Enum):
    none = ...
    uint4 = ...
    int8 = ...
    zero_point = ...
    float16 = ...
    bfloat16 = ...
    float32 = ...

class ActivationKind(enum.Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    clamped = ...
    relu = ...
    sigmoid = ...
    identity = ...

class ElementwiseKind(enum.Enum):
    add = ...
    mul = ...
    mul_by_position = ...
    glu = ...
    activate = ...
    softcap = ...
    clamp = ...

class PoolKind(enum.Enum):
    first = ...
    last = ...
    mean = ...
    max = ...
    concat = ...

class ReplacedKind(enum.Enum):
    embeddings = ...
    logits = ...
    scale = ...

class Rows:
    def __init__(self, array: Floats = ..., /) -> None: ...

class Vector:
    def __init__(self, values: Floats = ..., /) -> None: ...

class Grouping:
    def __init__(
        self, bits: int = ..., size: int = ..., lowest: int = ..., highest: int = ...,
        first_levels: int = ..., last_levels: int = ..., scales: Number = ..., offsets: Number = ...,
        blocks: Number = ..., /,
    ) -> None: ...  # fmt: skip

class Matrix:
    def __init__(
        self,
        packed: Bytes,
        type: Type,
        outputs: int,
        inputs: int,
        gated: bool,
        dot_product: bool,
        grouping: Grouping,
        /,
    ) -> None: ...

class Cache:
    def __init__(
        self, layer: Bytes, type: Type, compute: Type, block_size: int, heads: int, head_size: int,
        value_size: int, table: int, columns: int, column: int, /,
    ) -> None: ...  # fmt: skip

class State:
    def __init__(self, pool: Bytes, floats: int, per_block: int, first: int, /) -> None: ...

class Norm:
    def __init__(self, weight: Vector, eps: float, size: int, /) -> None: ...

class Activation:
    def __init__(self, kind: ActivationKind, alpha: float, limit: float, /) -> None: ...

class Rotation:
    def __init__(self, frequencies: Sequence[float], factor: float, /) -> None: ...

class Heads:
    def __init__(self, x: Rows, norm: Norm, angles: Rows, head_size: int, hadamard: bool, /) -> None: ...

class EncoderBounds:
    def __init__(self, ids: Sequence[int], sequences: int, pool_size: int, /) -> None: ...

class Bounds:
    def __init__(
        self, rows: int, outputs: int, vocabulary: int, rotations: int, blocks: int, block_size: int,
        window_columns: Sequence[int], state_blocks: int, adapter_slots: int, encoder: EncoderBounds,
        image_width: int, /,
    ) -> None: ...  # fmt: skip

class Embed:
    def __init__(self, table: Matrix, column: int, out: Rows, /) -> None: ...

class Angles:
    def __init__(self, rotations: Sequence[Rotation], axes: Sequence[int], out: Rows, /) -> None: ...

class Linear:
    def __init__(
        self, x: Rows, norm: Norm, matrix: Matrix, bias: Vector, up_bias: Vector, activation: Activation,
        gate_is_up: bool, residual: Rows, out: Rows, lora: Lora, /,
    ) -> None: ...  # fmt: skip

class AdapterParts:
    def __init__(self, slots: Bytes = ..., /) -> None: ...

class Lora:
    def __init__(self, parts: AdapterParts, type: Type, rank: int, /) -> None: ...

class AddLora:
    def __init__(self, lora: Lora, x: Rows, out: Rows, /) -> None: ...

class Replaced:
    def __init__(
        self, kind: ReplacedKind, parts: AdapterParts, rows_offset: int, type: Type, weight: Vector, x: Rows,
        own_logits: Rows, out: Rows, /,
    ) -> None: ...  # fmt: skip

class LayerNorm:
    def __init__(self, x: Rows, weight: Vector, bias: Vector, eps: float, out: Rows, /) -> None: ...

class Elementwise:
    def __init__(
        self, kind: ElementwiseKind, x: Rows, y: Rows, constant: float, upper_bound: float, period: int,
        activation: Activation, out: Rows, /,
    ) -> None: ...  # fmt: skip

class NormRope:
    def __init__(self, heads: Heads, out: Rows, /) -> None: ...

class CacheWrite:
    def __init__(self, keys: Heads, values: Rows, cache: Cache, /) -> None: ...

class Attention:
    def __init__(
        self,
        queries: Rows,
        cache: Cache,
        divisor: float,
        window: int,
        sinks: Vector,
        out: Rows,
        dot_product: bool,
        causal: bool,
        distance_bias: Rows,
        sees_whole_images: bool,
        /,
    ) -> None: ...

class Concat:
    def __init__(self, x: Rows, y: Rows, heads: int, out: Rows, /) -> None: ...

class Conv:
    def __init__(
        self, x: Rows, weights: Vector, bias: Vector, silu: bool, state: State, out: Rows, /
    ) -> None: ...

class Scan:
    def __init__(
        self, values: Rows, queries: Rows, keys: Rows, steps: Rows, betas: Rows, rates: Vector,
        step_bias: Vector, skip: Vector, tiled: bool, state: State, out: Rows, /,
    ) -> None: ...  # fmt: skip

class Route:
    def __init__(
        self, logits: Rows, sigmoid: bool, normalize: bool, selection_bias: Vector, scales: Vector,
        groups: int, top_groups: int, out: Rows, /,
    ) -> None: ...  # fmt: skip

class Experts:
    def __init__(self, route: Rows, linears: Sequence[Linear], down: bool, onto: Rows, /) -> None: ...

class AllGather:
    def __init__(self, index: int, /) -> None: ...

class UseRows:
    def __init__(self, outputs: bool, /) -> None: ...

class Outputs:
    def __init__(self, x: Rows, out: Rows, /) -> None: ...

class Pool:
    def __init__(self, kind: PoolKind, x: Rows, out: Rows, /) -> None: ...

class Splice:
    def __init__(self, out: Rows, /) -> None: ...

class Program:
    all_gather: Callable[[int, int], None]
    def __init__(
        self,
        isa: str,
        ops: Sequence[object],
        ops_for_cache: int,
        logits: Rows,
        bounds: Bounds,
        threads: int,
        /,
    ) -> None: ...
    def share_cores(self, table: Bytes, slot: int, cores: Sequence[int], /) -> None: ...
    def release_cores(self) -> None: ...
    def cores_contended(self) -> bool: ...
    def run(
        self, chunks: Sequence[Chunk], sampling: Sequence[SamplingRow], /
    ) -> tuple[list[_Sampled], list[bool]]: ...
    def encode(self, lengths: Ints, ids: Ints, /) -> None: ...
    def sample(self, logits: Rows, sampling: Sequence[SamplingRow], /) -> list[_Sampled]: ...
