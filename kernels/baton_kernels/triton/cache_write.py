"""Rotates queries and keys, each row in its sequence's regime, and writes keys and values to the pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.triton.batch import Batch
from baton_kernels.triton.cache import Pool, locate
from baton_kernels.triton.codes import encode
from baton_kernels.triton.device import Device

_SLAB = tl.constexpr(SLAB)
_HEADS = 8  # of one row, in a program


@triton.jit
def _angles(
    positions: tl.tensor, rotations: tl.tensor, table: tl.tensor, out: tl.tensor, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The angle is a float32 product, as in transformers. Its cosine and sine are rounded from float64."""
    row, pair = tl.program_id(0), tl.arange(0, BLOCK)
    own = table + tl.load(rotations + row) * (PAIRS + 1)
    angle = (tl.load(positions + row).to(tl.float32) * tl.load(own + pair, pair < PAIRS, 0.0)).to(tl.float64)
    factor = tl.load(own + PAIRS)
    tl.store(out + 2 * row * PAIRS + pair, tl.cos(angle).to(tl.float32) * factor, pair < PAIRS)
    tl.store(out + (2 * row + 1) * PAIRS + pair, tl.sin(angle).to(tl.float32) * factor, pair < PAIRS)


def angles(device: Device, batch: Batch, table: Tensor) -> Tensor:
    """[row, cos or sin, pair]. `table` has each regime's frequencies, and then its factor."""
    rows, pairs = len(batch.tokens), table.shape[1] - 1
    out = table.new_empty((rows, 2, pairs))
    device.launch(
        _angles, (rows,), batch.positions, batch.rotations, table, out,
        PAIRS=pairs, BLOCK=triton.next_power_of_2(pairs)
    )  # fmt: skip
    return out


@triton.jit
def _rotated(
    heads: tl.tensor, present: tl.tensor, angles: tl.tensor, HEAD: tl.constexpr, DIMS: tl.constexpr,
    PAIRS: tl.constexpr, SPREAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[head, dimension], turned half against half. Then `SPREAD` levels of a Hadamard transform."""
    dim = tl.arange(0, DIMS)[None, :]
    low, turned = dim < PAIRS, dim < 2 * PAIRS
    x = tl.load(heads + dim, present & (dim < HEAD), 0.0)
    partner = tl.load(heads + tl.where(low, dim + PAIRS, dim - PAIRS), present & turned, 0.0)
    cos, sin = tl.load(angles + dim % PAIRS, turned, 1.0), tl.load(angles + PAIRS + dim % PAIRS, turned, 0.0)
    x = x * cos + tl.where(low, -partner, partner) * sin
    for level in tl.static_range(SPREAD):
        other = tl.gather(x, tl.broadcast_to(dim ^ (1 << level), x.shape), 1)
        x = other + tl.where((dim >> level) & 1 == 1, -x, x)
    return x * 0.5 ** (SPREAD / 2)


@triton.jit(do_not_specialize=["layer"])
def _write(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, angles: tl.tensor, positions: tl.tensor, blocks: tl.tensor,
    queries: tl.tensor, data: tl.tensor, scales: tl.tensor, broken: tl.tensor, layer: tl.tensor,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, QUERY_HEADS: tl.constexpr,
    PAIRS: tl.constexpr, SPREAD: tl.constexpr, AT_ONCE: tl.constexpr, KV: tl.constexpr, HEADS: tl.constexpr,
    HEAD: tl.constexpr, PADDED: tl.constexpr, DIMS: tl.constexpr, ELEMENT: tl.constexpr,
    BLOCK_BYTES: tl.constexpr, SLABS: tl.constexpr, SLAB_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE
    head, dim = first + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    start, own, block = head[:, None] * HEAD, angles + 2 * row * PAIRS, tl.load(blocks + row)
    present = head[:, None] < QUERY_HEADS
    query = _rotated(q + row * Q_STRIDE + start, present, own, HEAD, DIMS, PAIRS, SPREAD)
    query *= 1.4426950408889634 / HEAD**0.5  # attention takes powers of two
    tl.store(
        queries + row * QUERY_HEADS * HEAD + start + dim,
        query.to(queries.dtype.element_ty),
        present & (dim < HEAD),
    )

    if (first < HEADS) & (block >= 0):  # a row that only pads a graph has no block
        kept = head[:, None] < HEADS
        key = _rotated(k + row * K_STRIDE + start, kept, own, HEAD, DIMS, PAIRS, SPREAD)
        value = tl.load(v + row * V_STRIDE + start + dim, kept & (dim < HEAD), 0.0)
        sound = (tl.abs(key) < 2.0**127) & (tl.abs(value) < 2.0**127)
        tl.store(broken + row, 1, tl.min(sound.to(tl.int32)) == 0)
        slab, slot = locate(
            block, tl.load(positions + row), layer * HEADS + head, BLOCK_BYTES, SLABS, SLAB_BYTES
        )
        if scales is not None:
            key, key_scale = encode(key, KV)
            value, value_scale = encode(value, KV)
            own_scales = scales + (slab + 2 * _SLAB * PADDED) // 4 + slot
            tl.store(own_scales, key_scale, head < HEADS)
            tl.store(own_scales + _SLAB, value_scale, head < HEADS)
        place = data + slab[:, None] // ELEMENT + slot * PADDED + dim
        tl.store(place, key.to(data.dtype.element_ty), kept & (dim < PADDED))
        tl.store(place + _SLAB * PADDED, value.to(data.dtype.element_ty), kept & (dim < PADDED))


def write(
    device: Device,
    pool: Pool,
    batch: Batch,
    layer: int,
    qkv: list[Tensor],
    angles: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the queries, rotated and scaled."""
    (q, k, v), size = qkv, pool.shape.head_size
    queries, heads = q.new_empty(q.shape, dtype=dtype), q.shape[1] // size
    device.launch(
        _write, (len(q), triton.cdiv(heads, _HEADS)),
        q, k, v, angles, batch.positions, batch.blocks, queries, pool.data, pool.scales, batch.broken, layer,
        Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), QUERY_HEADS=heads,
        PAIRS=angles.shape[2], SPREAD=(size & -size).bit_length() - 1 if pool.shape.scaled else 0,
        AT_ONCE=_HEADS, stages=1, **pool.constants,
    )  # fmt: skip
    return queries
