"""Rotates queries and keys, each row in its sequence's regime, and writes keys and values to the pool."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.triton.batch import Batch
from baton_kernels.triton.cache import Layer, block_of, slab_offset
from baton_kernels.triton.chain import await_inputs, start_next
from baton_kernels.triton.codes import encode, spread
from baton_kernels.triton.device import Device

_SLAB = tl.constexpr(SLAB)
_VALUES = 2048  # in a program


@triton.jit
def _angles(
    positions: tl.tensor, rotations: tl.tensor, table: tl.tensor, out: tl.tensor, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The angle is a float32 product, as in transformers. Its cosine and sine are rounded from float64."""
    await_inputs(PDL)
    row, pair = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, BLOCK)[None, :]
    own = table + tl.load(rotations + row) * (PAIRS + 1)
    angle = (tl.load(positions + row).to(tl.float32) * tl.load(own + pair, pair < PAIRS, 0.0)).to(tl.float64)
    factor = tl.load(own + PAIRS)
    tl.store(out + 2 * row * PAIRS + pair, tl.cos(angle).to(tl.float32) * factor, pair < PAIRS)
    tl.store(out + (2 * row + 1) * PAIRS + pair, tl.sin(angle).to(tl.float32) * factor, pair < PAIRS)


def angles(device: Device, batch: Batch, table: Tensor) -> Tensor:
    """[row, cos or sin, pair]. `table` has each regime's frequencies, and then its factor."""
    rows, pairs = batch.size.rows, table.shape[1] - 1
    out = table.new_empty((rows, 2, pairs))
    device.launch(
        _angles, (rows // 16,), batch.positions, batch.rotations, table, out,
        PAIRS=pairs, BLOCK=triton.next_power_of_2(pairs)
    )  # fmt: skip
    return out


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, row: tl.tensor, HEAD: tl.constexpr, DIMS: tl.constexpr,
    PAIRS: tl.constexpr, SPREAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[head, dimension], turned half against half. Then `SPREAD` levels of a Hadamard transform."""
    dim = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads[:, None] + dim, dim < HEAD, 0.0)
    if angles is not None:
        low, turned, own = dim < PAIRS, dim < 2 * PAIRS, angles + 2 * row[:, None] * PAIRS + dim % PAIRS
        partner = tl.load(heads[:, None] + tl.where(low, dim + PAIRS, dim - PAIRS), turned, 0.0)
        cos, sin = tl.load(own, turned, 1.0), tl.load(own + PAIRS, turned, 0.0)
        x = x * cos + tl.where(low, -partner, partner) * sin
    return spread(x, SPREAD)


@triton.jit
def _rope(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, scale: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HEAD: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr, SPREAD: tl.constexpr,
    AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    index, dim = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    row = index // HEADS
    turned = _rotated(x + row * STRIDE + index % HEADS * HEAD, angles, row, HEAD, DIMS, PAIRS, SPREAD)
    tl.store(out + index[:, None] * HEAD + dim, (turned * scale).to(out.dtype.element_ty), dim < HEAD)


def _turning(angles: Tensor | None, head_size: int, spread: bool) -> dict[str, Any]:
    """A step's rows are a multiple of 16, so every program has `AT_ONCE` heads."""
    dims = max(SLAB, triton.next_power_of_2(head_size))
    return {
        "DIMS": dims,
        "PAIRS": 0 if angles is None else angles.shape[2],
        "SPREAD": (head_size & -head_size).bit_length() - 1 if spread else 0,
        "AT_ONCE": min(16, _VALUES // dims),
    }


def rope(
    device: Device, x: Tensor, angles: Tensor | None, head_size: int, dtype: torch.dtype, *,
    spread: bool = False, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    out, heads = x.new_empty(x.shape, dtype=dtype), x.shape[1] // head_size
    turning = _turning(angles, head_size, spread)
    device.launch(
        _rope, (len(x) * heads // turning["AT_ONCE"],), x, angles, out, scale, STRIDE=x.stride(0),
        HEADS=heads, HEAD=head_size, **turning,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["column"])
def _write(
    k: tl.tensor, v: tl.tensor, angles: tl.tensor, positions: tl.tensor, owners: tl.tensor, tables: tl.tensor,
    heap: tl.tensor, data: tl.tensor, broken: tl.tensor, column: tl.tensor, S: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr,
    PAIRS: tl.constexpr, SPREAD: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    start_next(PDL)
    index = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    row, head = index // S.heads, index % S.heads
    dim, value_dim = tl.arange(0, DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    owner, position = tl.load(owners + row), tl.load(positions + row)
    kept = owner >= 0
    block = block_of(heap + tl.load(tables + owner, kept, 0) + column, position, kept, S)
    slab = data + slab_offset(block, position, head, S)
    await_inputs(PDL)  # the host wrote all that was read so far
    key = _rotated(k + row * K_STRIDE + head * S.key_size, angles, row, S.key_size, DIMS, PAIRS, SPREAD)
    value = tl.load(
        v + (row * V_STRIDE + head * S.value_size)[:, None] + value_dim, value_dim < S.value_size, 0.0
    )
    sound = tl.min((tl.abs(key) < 2.0**127).to(tl.int32), 1) & tl.min(
        (tl.abs(value) < 2.0**127).to(tl.int32), 1
    )
    tl.store(broken + row, 1, sound == 0)
    slot = position % _SLAB
    if S.scaled:
        key, key_scale = encode(key, tl.constexpr(S.dtype))
        value, value_scale = encode(value, tl.constexpr(S.dtype))
        scales = (slab + S.scales_at).to(tl.pointer_type(tl.float32)) + slot
        tl.store(scales, key_scale, kept)
        tl.store(scales + _SLAB, value_scale, kept)
    keys, values = slab + slot * S.key_row, slab + _SLAB * S.key_row + slot * S.value_row
    tl.store(keys[:, None] + dim, key.to(data.dtype.element_ty), kept[:, None] & (dim < S.key_row))
    tl.store(
        values[:, None] + value_dim,
        value.to(data.dtype.element_ty),
        kept[:, None] & (value_dim < S.value_row),
    )


def write(device: Device, layer: Layer, batch: Batch, k: Tensor, v: Tensor, angles: Tensor | None) -> None:
    slabs = layer.slabs
    turning = _turning(angles, slabs.key_size, slabs.scaled)
    device.launch(
        _write, (len(k) * slabs.heads // turning["AT_ONCE"],), k, v, angles, batch.positions, batch.owners,
        batch.tables[layer.table], batch.heap, layer.data, batch.broken, layer.column, S=slabs,
        K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), VALUE_DIMS=triton.next_power_of_2(slabs.value_row),
        **turning,
    )  # fmt: skip
