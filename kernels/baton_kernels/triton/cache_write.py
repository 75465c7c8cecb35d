"""Rotates queries and keys, each row in its sequence's regime, and writes keys and values to the pool."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.triton.batch import Batch
from baton_kernels.triton.cache import Layer, locate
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
    heads: tl.tensor, present: tl.tensor, angles: tl.tensor, row: tl.tensor, HEAD: tl.constexpr,
    DIMS: tl.constexpr, PAIRS: tl.constexpr, SPREAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[head, dimension], turned half against half. Then `SPREAD` levels of a Hadamard transform."""
    dim = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads + dim, present & (dim < HEAD), 0.0)
    if angles is not None:
        low, turned, own = dim < PAIRS, dim < 2 * PAIRS, angles + 2 * row * PAIRS + dim % PAIRS
        partner = tl.load(heads + tl.where(low, dim + PAIRS, dim - PAIRS), present & turned, 0.0)
        cos, sin = tl.load(own, turned, 1.0), tl.load(own + PAIRS, turned, 0.0)
        x = x * cos + tl.where(low, -partner, partner) * sin
    x *= 0.5 ** (SPREAD / 2)
    for level in tl.static_range(SPREAD):
        other = tl.gather(x, tl.broadcast_to(dim ^ (1 << level), x.shape), 1)
        x = other + tl.where((dim >> level) & 1 == 1, -x, x)
    return x


@triton.jit
def _rope(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, scale: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HEAD: tl.constexpr, DIMS: tl.constexpr, PAIRS: tl.constexpr, SPREAD: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    turned = _rotated(x + row * STRIDE + head * HEAD, head < HEADS, angles, row, HEAD, DIMS, PAIRS, SPREAD)
    place = out + (row * HEADS + head) * HEAD + dim
    tl.store(place, (turned * scale).to(out.dtype.element_ty), (head < HEADS) & (dim < HEAD))


def _turning(angles: Tensor | None, head_size: int, spread: bool) -> dict[str, int]:
    levels = (head_size & -head_size).bit_length() - 1 if spread else 0
    return {"PAIRS": 0 if angles is None else angles.shape[2], "SPREAD": levels, "AT_ONCE": _HEADS}


def rope(
    device: Device, x: Tensor, angles: Tensor | None, head_size: int, dtype: torch.dtype, *,
    spread: bool = False, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    out, heads = x.new_empty(x.shape, dtype=dtype), x.shape[1] // head_size
    device.launch(
        _rope, (len(x), triton.cdiv(heads, _HEADS)), x, angles, out, scale, STRIDE=x.stride(0), HEADS=heads,
        HEAD=head_size, DIMS=triton.next_power_of_2(head_size), **_turning(angles, head_size, spread),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["layer"])
def _write(
    k: tl.tensor, v: tl.tensor, angles: tl.tensor, positions: tl.tensor, blocks: tl.tensor, data: tl.tensor,
    scales: tl.tensor, broken: tl.tensor, layer: tl.tensor, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr, SPREAD: tl.constexpr, AT_ONCE: tl.constexpr, KV: tl.constexpr, HEADS: tl.constexpr,
    HEAD: tl.constexpr, PADDED: tl.constexpr, DIMS: tl.constexpr, ELEMENT: tl.constexpr,
    BLOCK_BYTES: tl.constexpr, SLABS: tl.constexpr, SLAB_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE
    head, dim = first + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    start, block = head[:, None] * HEAD, tl.load(blocks + row)
    if block >= 0:  # a row that only pads a graph has no block
        kept = head[:, None] < HEADS
        key = _rotated(k + row * K_STRIDE + start, kept, angles, row, HEAD, DIMS, PAIRS, SPREAD)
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


def write(device: Device, layer: Layer, batch: Batch, k: Tensor, v: Tensor, angles: Tensor | None) -> None:
    shape = layer.shape
    device.launch(
        _write, (len(k), triton.cdiv(shape.heads, _HEADS)),
        k, v, angles, batch.positions, batch.blocks, layer.data, layer.scales, batch.broken,
        layer.index_in_group, K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), stages=1,
        **_turning(angles, shape.head_size, shape.scaled), **layer.constants,
    )  # fmt: skip
