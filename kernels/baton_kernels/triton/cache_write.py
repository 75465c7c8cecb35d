"""Applies rope to queries and keys, each row in its sequence's regime, and writes KV to the pool."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.triton.batch import DeviceBatch
from baton_kernels.triton.cache import KVLayer, block_of, slab_offset
from baton_kernels.triton.device import Device
from baton_kernels.triton.kv_quant import hadamard_transform, quantize
from baton_kernels.triton.pdl import await_inputs, launch_dependents

_SLAB = tl.constexpr(SLAB)
_PROGRAM_VALUES = 2048


@triton.jit(do_not_specialize=["rows"])
def _angles(
    positions: tl.tensor, axes: tl.tensor, rotations: tl.tensor, table: tl.tensor, out: tl.tensor,
    rows: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute each row's cos and sin in float64, from an angle that is float32 as in transformers."""
    await_inputs(PDL)
    row, pair = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, BLOCK)[None, :]
    freq = table + tl.load(rotations + row) * (PAIRS + 1)
    at = row if axes is None else tl.load(axes + pair, pair < PAIRS, 0) * rows + row
    angle = (tl.load(positions + at).to(tl.float32) * tl.load(freq + pair, pair < PAIRS, 0.0)).to(tl.float64)
    factor = tl.load(freq + PAIRS)
    tl.store(out + 2 * row * PAIRS + pair, tl.cos(angle).to(tl.float32) * factor, pair < PAIRS)
    tl.store(out + (2 * row + 1) * PAIRS + pair, tl.sin(angle).to(tl.float32) * factor, pair < PAIRS)


def angles(
    device: Device, positions: Tensor, axes: Tensor | None, rotations: Tensor, table: Tensor
) -> Tensor:
    """Return [row, cos or sin, pair]. With `axes`, `positions` is [axis, row]."""
    rows, pairs = len(rotations), table.shape[1] - 1
    out = table.new_empty((rows, 2, pairs))
    device.launch(
        _angles, (rows // 16,), positions, axes, rotations, table, out, rows,
        PAIRS=pairs, BLOCK=triton.next_power_of_2(pairs)
    )  # fmt: skip
    return out


@triton.jit
def _rotated(
    heads: tl.tensor, angles: tl.tensor, row: tl.tensor, HEAD: tl.constexpr, DIMS: tl.constexpr,
    PAIRS: tl.constexpr, HADAMARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [head, dimension], and apply rotate-half rope and `HADAMARD` levels of a Hadamard transform."""
    dim = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads[:, None] + dim, dim < HEAD, 0.0)
    if angles is not None:
        low, rotary, cos_at = dim < PAIRS, dim < 2 * PAIRS, angles + 2 * row[:, None] * PAIRS + dim % PAIRS
        partner = tl.load(heads[:, None] + tl.where(low, dim + PAIRS, dim - PAIRS), rotary, 0.0)
        cos, sin = tl.load(cos_at, rotary, 1.0), tl.load(cos_at + PAIRS, rotary, 0.0)
        x = x * cos + tl.where(low, -partner, partner) * sin
    return hadamard_transform(x, HADAMARD)


@triton.jit
def _rope(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, scale: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HEAD: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr, HADAMARD: tl.constexpr,
    AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    index, dim = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    row = index // HEADS
    rotated = _rotated(x + row * STRIDE + index % HEADS * HEAD, angles, row, HEAD, DIMS, PAIRS, HADAMARD)
    tl.store(out + index[:, None] * HEAD + dim, (rotated * scale).to(out.dtype.element_ty), dim < HEAD)


def _rope_constants(angles: Tensor | None, head_size: int, hadamard: bool) -> dict[str, Any]:
    """A step's rows are a multiple of 16, so every program gets a full `AT_ONCE` heads."""
    dims = max(SLAB, triton.next_power_of_2(head_size))
    return {
        "DIMS": dims,
        "PAIRS": 0 if angles is None else angles.shape[2],
        "HADAMARD": (head_size & -head_size).bit_length() - 1 if hadamard else 0,
        "AT_ONCE": min(16, _PROGRAM_VALUES // dims),
    }


def rope(
    device: Device, x: Tensor, angles: Tensor | None, head_size: int, dtype: torch.dtype, *,
    hadamard: bool = False, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    out, heads = x.new_empty(x.shape, dtype=dtype), x.shape[1] // head_size
    constants = _rope_constants(angles, head_size, hadamard)
    device.launch(
        _rope, (len(x) * heads // constants["AT_ONCE"],), x, angles, out, scale, STRIDE=x.stride(0),
        HEADS=heads, HEAD=head_size, **constants,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["column"])
def _write(
    k: tl.tensor, v: tl.tensor, angles: tl.tensor, positions: tl.tensor, owners: tl.tensor, tables: tl.tensor,
    heap: tl.tensor, data: tl.tensor, broken: tl.tensor, column: tl.tensor, S: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr,
    PAIRS: tl.constexpr, HADAMARD: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    index = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    row, head = index // S.heads, index % S.heads
    dim, value_dim = tl.arange(0, DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    owner, position = tl.load(owners + row), tl.load(positions + row)
    kept = owner >= 0
    block = block_of(heap + tl.load(tables + owner, kept, 0) + column, position, kept, S)
    slab = data + slab_offset(block, position, head, S)
    await_inputs(PDL)  # everything read above was written by the host, not by a kernel
    key = _rotated(k + row * K_STRIDE + head * S.key_size, angles, row, S.key_size, DIMS, PAIRS, HADAMARD)
    value = tl.load(
        v + (row * V_STRIDE + head * S.value_size)[:, None] + value_dim, value_dim < S.value_size, 0.0
    )
    finite = tl.min((tl.abs(key) < 2.0**127).to(tl.int32), 1) & tl.min(
        (tl.abs(value) < 2.0**127).to(tl.int32), 1
    )
    tl.store(broken + row, 1, finite == 0)
    slot = position % _SLAB
    if S.scaled:
        key, key_scale = quantize(key, tl.constexpr(S.dtype))
        value, value_scale = quantize(value, tl.constexpr(S.dtype))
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


def write(
    device: Device, layer: KVLayer, batch: DeviceBatch, k: Tensor, v: Tensor, angles: Tensor | None
) -> None:
    slabs = layer.slabs
    constants = _rope_constants(angles, slabs.key_size, slabs.scaled)
    device.launch(
        _write, (len(k) * slabs.heads // constants["AT_ONCE"],), k, v, angles, batch.positions, batch.owners,
        batch.tables[layer.table], batch.heap, layer.data, batch.broken, layer.column, S=slabs,
        K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), VALUE_DIMS=triton.next_power_of_2(slabs.value_row),
        **constants,
    )  # fmt: skip
