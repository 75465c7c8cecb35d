"""Convolutions and scans, whose state passes from token to token in prefill as in decode.

A piece of a state is [tap or key dimension][16 channels]. A save is its token count, and then its blocks.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.ops import Scan
from baton_kernels.triton.batch import SEQUENCE_FIELDS, Batch
from baton_kernels.triton.cache import StateLayer
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import sigmoid

_SLAB, _FIELDS = tl.constexpr(SLAB), tl.constexpr(SEQUENCE_FIELDS)
_ROWS, _CHANNELS = 16, 128  # of a convolution, in a program
_STATE_VALUES = 4096  # of a scan, in a program


@triton.jit
def _place(
    data: tl.tensor, blocks: tl.tensor, first_piece: tl.tensor, channel: tl.tensor, present: tl.tensor,
    G: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a channel's first value in the state that has these blocks."""
    piece = first_piece + channel // _SLAB
    block = tl.load(blocks + piece // G.together, present, 0)
    return data + block.to(tl.int64) * BLOCK + piece % G.together * G.floats + channel % _SLAB


@triton.jit(do_not_specialize=["first_piece"])
def _conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, owners: tl.tensor, sequences: tl.tensor,
    heap: tl.tensor, data: tl.tensor, first_piece: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, owner = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.load(owners + row)
    own, real = sequences + tl.maximum(owner, 0) * _FIELDS, (channel < WIDTH) & (owner >= 0)
    done = row - tl.load(own)
    resumes = real & (tl.load(own + 2) > 0) & (done < TAPS - 1)
    state = _place(data, heap + tl.load(own + 3), first_piece, channel, resumes, G, BLOCK)
    sums = tl.full((ROWS, CHANNELS), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        fresh = done + tap >= TAPS - 1
        value = tl.load(x + (row + tap - (TAPS - 1)) * STRIDE + channel, real & fresh, 0.0)
        value = tl.where(fresh, value, tl.load(state + (done + tap) * _SLAB, resumes & ~fresh, 0.0))
        sums += value * tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0)
    if bias is not None:
        sums += tl.load(bias + channel, channel < WIDTH, 0.0)
    if SILU:
        sums *= sigmoid(sums)
    tl.store(out + row * WIDTH + channel, sums, channel < WIDTH)


@triton.jit(do_not_specialize=["first_piece"])
def _save_inputs(
    x: tl.tensor, sequences: tl.tensor, heap: tl.tensor, data: tl.tensor, first_piece: tl.tensor,
    G: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    KEPT: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """After `_conv`, and from one reading of the old state, since a save may overwrite that."""
    own = sequences + tl.program_id(0) * _FIELDS
    if tl.load(own + 5) > 0:
        tap = tl.arange(0, TAPS)[:, None]
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        held = channel < G.pieces * _SLAB
        resumes = held & (tl.load(own + 2) > 0)
        state = _place(data, heap + tl.load(own + 3), first_piece, channel, resumes, G, BLOCK)
        old = tl.load(state + tap * _SLAB, resumes & (tap < KEPT), 0.0)
        tl.debug_barrier()
        for index in range(tl.load(own + 5)):
            save = heap + tl.load(own + 4) + index * (1 + COLUMNS)
            at = tl.load(save) + tap
            row = (tl.load(own) + at - KEPT).to(tl.int64)
            fresh = tl.load(x + row * STRIDE + channel, (channel < WIDTH) & (at >= KEPT) & (tap < KEPT), 0.0)
            kept = tl.gather(old, tl.broadcast_to(tl.minimum(at, TAPS - 1), old.shape), 0)
            place = _place(data, save + 1, first_piece, channel, held, G, BLOCK) + tap * _SLAB
            tl.store(place, tl.where(at < KEPT, kept, fresh), held & (tap < KEPT))


def conv(
    device: Device,
    layer: StateLayer,
    batch: Batch,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
) -> Tensor:
    (rows, width), taps, out = x.shape, weight.shape[-1], x.new_empty(x.shape)
    state = batch.sequences, batch.heap, layer.data, layer.first_piece
    shape: dict[str, Any] = {
        "G": layer.group,
        "BLOCK": layer.data.stride(0),
        "WIDTH": width,
        "STRIDE": x.stride(0),
    }
    device.launch(
        _conv, (rows // _ROWS, triton.cdiv(width, _CHANNELS)), x, weight, bias, out, batch.owners, *state,
        TAPS=taps, SILU=silu, ROWS=_ROWS, CHANNELS=_CHANNELS, **shape,
    )  # fmt: skip
    device.launch(
        _save_inputs, (batch.size.sequences, triton.cdiv(width, 4 * _CHANNELS)), x, *state,
        COLUMNS=layer.columns, KEPT=taps - 1, TAPS=triton.next_power_of_2(taps), CHANNELS=4 * _CHANNELS,
        **shape,
    )  # fmt: skip
    return out


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what rounding 1 + small has lost."""
    small = tl.exp(-tl.abs(x))
    near_one = 1 + small
    logarithm = tl.where(near_one == 1, small, tl.log(near_one) * (small / (near_one - 1)))
    return tl.where(x < 0, 0.0, x) + logarithm


@triton.jit(do_not_specialize=["first_piece"])
def _scan(
    x: tl.tensor, q: tl.tensor, k: tl.tensor, dt: tl.tensor, beta: tl.tensor, dt_bias: tl.tensor,
    rates: tl.tensor, skip: tl.tensor, out: tl.tensor, sequences: tl.tensor, heap: tl.tensor, data: tl.tensor,
    first_piece: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, TILED: tl.constexpr, DIMS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Some channels of one head, through one sequence's tokens."""
    own, head = sequences + tl.program_id(0) * _FIELDS, tl.program_id(1)
    if tl.load(own + 1) > 0:
        dim, channel = (
            tl.arange(0, DIMS)[:, None],
            tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :],
        )
        key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
        pieces, held = first_piece + head * (G.pieces // HEADS), channel < G.pieces // HEADS * _SLAB
        resumes = held & (tl.load(own + 2) > 0)
        place = _place(data, heap + tl.load(own + 3), pieces, channel, resumes, G, BLOCK)
        state = tl.load(place + dim * _SLAB, resumes & (dim < KEY), 0.0)
        tl.debug_barrier()  # a save may overwrite it
        first, saves, done = tl.load(own), tl.load(own + 5), tl.full((), 0, tl.int32)
        shift, rate = tl.load(dt_bias + head), tl.load(rates + head)
        for index in range(saves + 1):
            save = heap + tl.load(own + 4) + index * (1 + COLUMNS)
            stop = tl.load(save, index < saves, tl.load(own + 1))
            for token in range(done, stop):
                row = (first + token).to(tl.int64)
                at, key_at = row * HEADS + head, (row * KEY_HEADS + key_head) * KEY + dim
                value, key = (
                    tl.load(x + at * VALUE + channel, channel < VALUE, 0.0),
                    tl.load(k + key_at, dim < KEY, 0.0),
                )
                step = _softplus(tl.load(dt + at) + shift)
                state *= tl.exp(rate * step)
                if beta is None:
                    state += key * (value * step)
                else:
                    state += key * ((value - tl.sum(key * state, 0)[None, :]) * sigmoid(tl.load(beta + at)))
                result = tl.sum(tl.load(q + key_at, dim < KEY, 0.0) * state, 0)[None, :]
                if skip is not None:
                    result += tl.load(skip + head) * value
                tl.store(out + at * VALUE + channel, result, channel < VALUE)
            done = stop
            if index < saves:
                saved = _place(data, save + 1, pieces, channel, held, G, BLOCK)
                tl.store(saved + dim * _SLAB, state, held & (dim < KEY))


def scan(
    device: Device, layer: StateLayer, batch: Batch, node: Scan, x: Tensor, *operands: Tensor | None
) -> Tensor:
    """The operands are q, k, dt, beta, dt_bias, rates and skip, with no gaps between their rows."""
    out, value, dims = x.new_empty(x.shape), node.width // node.heads, triton.next_power_of_2(node.key_size)
    channels = max(SLAB, min(triton.next_power_of_2(value), _STATE_VALUES // dims))
    device.launch(
        _scan, (batch.size.sequences, node.heads, triton.cdiv(value, channels)), x, *operands, out,
        batch.sequences, batch.heap, layer.data, layer.first_piece, G=layer.group, BLOCK=layer.data.stride(0),
        COLUMNS=layer.columns, HEADS=node.heads, KEY_HEADS=node.k.width // node.key_size, KEY=node.key_size,
        VALUE=value, TILED=node.tiled, DIMS=dims, CHANNELS=channels,
    )  # fmt: skip
    return out
