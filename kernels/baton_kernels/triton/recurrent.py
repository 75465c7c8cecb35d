"""The causal convolution and the scan (Mamba-2 and the gated delta rule), for prefill and decode alike.

A state is stored in pieces of [tap or key dimension][16 channels]. A save writes the state to blocks after
some token of a chunk. Its record is a token count, followed by the ids of the blocks to write.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.ops import Scan
from baton_kernels.triton.batch import SEQUENCE_FIELDS, DeviceBatch
from baton_kernels.triton.cache import StateLayer
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import sigmoid
from baton_kernels.triton.pdl import await_inputs

_SLAB, _FIELDS = tl.constexpr(SLAB), tl.constexpr(SEQUENCE_FIELDS)
_ROWS, _CHANNELS = 16, 128  # per program, in the kernels that are parallel over tokens


@dataclass(frozen=True)
class ScanShape:
    """A scan's heads and strides, as a compile-time constant."""

    count: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool
    x_stride: int  # this and the rest are the operands' row strides
    q_stride: int
    k_stride: int
    dt_stride: int
    beta_stride: int


@triton.jit
def _state_ptr(
    data: tl.tensor, blocks: tl.tensor, first_piece: tl.tensor, channel: tl.tensor, present: tl.tensor,
    G: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Point to a channel's first value, in the state that these blocks hold."""
    piece = first_piece + channel // _SLAB
    block = tl.load(blocks + piece // G.per_block, present, 0)
    return data + block.to(tl.int64) * BLOCK + piece % G.per_block * G.floats + channel % _SLAB


@triton.jit(do_not_specialize=["first_piece"])
def _conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, owners: tl.tensor, sequences: tl.tensor,
    heap: tl.tensor, data: tl.tensor, first_piece: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, owner = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :], tl.load(owners + row)
    seq, real = sequences + tl.maximum(owner, 0) * _FIELDS, (channel < WIDTH) & (owner >= 0)
    done = row - tl.load(seq)
    resumes = real & (tl.load(seq + 2) > 0) & (done < TAPS - 1)
    state = _state_ptr(data, heap + tl.load(seq + 3), first_piece, channel, resumes, G, BLOCK)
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
    KEPT: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Save the convolution's state, after `_conv`. The old state is read once, as a save may overwrite it."""
    await_inputs(PDL)
    seq = sequences + tl.program_id(0) * _FIELDS
    if tl.load(seq + 5) > 0:
        tap = tl.arange(0, TAPS)[:, None]
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        held = channel < G.pieces * _SLAB
        resumes = held & (tl.load(seq + 2) > 0)
        state = _state_ptr(data, heap + tl.load(seq + 3), first_piece, channel, resumes, G, BLOCK)
        old = tl.load(state + tap * _SLAB, resumes & (tap < KEPT), 0.0)
        tl.debug_barrier()
        for index in range(tl.load(seq + 5)):
            save = heap + tl.load(seq + 4) + index * (1 + COLUMNS)
            at = tl.load(save) + tap
            row = (tl.load(seq) + at - KEPT).to(tl.int64)
            fresh = tl.load(x + row * STRIDE + channel, (channel < WIDTH) & (at >= KEPT) & (tap < KEPT), 0.0)
            kept = tl.gather(old, tl.broadcast_to(tl.minimum(at, TAPS - 1), old.shape), 0)
            place = _state_ptr(data, save + 1, first_piece, channel, held, G, BLOCK) + tap * _SLAB
            tl.store(place, tl.where(at < KEPT, kept, fresh), held & (tap < KEPT))


def conv(
    device: Device,
    layer: StateLayer,
    batch: DeviceBatch,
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
    """Compute softplus with an accurate log1p: the quotient corrects the rounding of `1 + small`."""
    small = tl.exp(-tl.abs(x))
    near_one = 1 + small
    logarithm = tl.where(near_one == 1, small, tl.log(near_one) * (small / (near_one - 1)))
    return tl.where(x < 0, 0.0, x) + logarithm


@triton.jit
def _scan_factors(
    q: tl.tensor, k: tl.tensor, dt: tl.tensor, beta: tl.tensor, dt_bias: tl.tensor, rates: tl.tensor,
    factors: tl.tensor, H: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Precompute what does not depend on the state, for rows of one head: decay, gain and q @ k."""
    await_inputs(PDL)
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    step = _softplus(tl.load(dt + row * H.dt_stride + head) + tl.load(dt_bias + head))
    gain = step if beta is None else sigmoid(tl.load(beta + row * H.beta_stride + head))
    dim = tl.arange(0, DIMS)[None, :]
    at = _key_head(head, H) * H.key_size + dim
    query = tl.load(q + row[:, None] * H.q_stride + at, dim < H.key_size, 0.0)
    key = tl.load(k + row[:, None] * H.k_stride + at, dim < H.key_size, 0.0)
    out = factors + (row * H.count + head) * 3
    tl.store(out, tl.exp(tl.load(rates + head) * step))
    tl.store(out + 1, gain)
    tl.store(out + 2, tl.sum(query * key, 1))


@triton.jit
def _key_head(head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return head % H.key_heads if H.tiled else head // (H.count // H.key_heads)


@triton.jit(do_not_specialize=["first_piece"])
def _scan(
    x: tl.tensor, q: tl.tensor, k: tl.tensor, factors: tl.tensor, skip: tl.tensor, out: tl.tensor,
    sequences: tl.tensor, heap: tl.tensor, data: tl.tensor, first_piece: tl.tensor, G: tl.constexpr,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr, H: tl.constexpr, DELTA: tl.constexpr, DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Scan 16 channels of one head through one sequence's tokens.

    A token's time is the latency of its reductions, so both of them read the old state and run in parallel.
    """
    await_inputs(PDL)
    seq, head = sequences + tl.program_id(2) * _FIELDS, tl.program_id(1)
    if tl.load(seq + 1) > 0:
        dim, channel = tl.arange(0, DIMS)[:, None], tl.program_id(0) * _SLAB + tl.arange(0, _SLAB)[None, :]
        key_at = _key_head(head, H) * H.key_size + dim
        is_key, is_value = dim < H.key_size, channel < H.value_size
        pieces, held = first_piece + head * (G.pieces // H.count), channel < G.pieces // H.count * _SLAB
        resumes = held & (tl.load(seq + 2) > 0)
        place = _state_ptr(data, heap + tl.load(seq + 3), pieces, channel, resumes, G, BLOCK)
        state = tl.load(place + dim * _SLAB, resumes & is_key, 0.0)
        tl.debug_barrier()  # a save may overwrite the state that was just read
        first, saves = tl.load(seq), tl.load(seq + 5)
        for index in range(saves + 1):
            save = heap + tl.load(seq + 4) + index * (1 + COLUMNS)
            # `start` is reloaded: Triton miscompiles a loop-carried variable that only bounds an inner loop.
            start, stop = (
                tl.load(save - (1 + COLUMNS), index > 0, 0),
                tl.load(save, index < saves, tl.load(seq + 1)),
            )
            for token in tl.range(start, stop, num_stages=4):
                row = (first + token).to(tl.int64)
                at = row * H.count + head
                decay, gain = tl.load(factors + 3 * at), tl.load(factors + 3 * at + 1)
                value = tl.load(x + row * H.x_stride + head * H.value_size + channel, is_value, 0.0)
                query = tl.load(q + row * H.q_stride + key_at, is_key, 0.0)
                key = tl.load(k + row * H.k_stride + key_at, is_key, 0.0)
                if DELTA:
                    read, known = tl.split(tl.sum(tl.join(query * state, key * state), 0))
                    written = (value - decay * known[None, :]) * gain
                else:
                    read, written = tl.sum(query * state, 0), value * gain
                state = tl.fma(key, written, state * decay)
                result = decay * read[None, :] + tl.load(factors + 3 * at + 2) * written
                if skip is not None:
                    result += tl.load(skip + head) * value
                tl.store(out + at * H.value_size + channel, result, is_value)
            if index < saves:
                saved = _state_ptr(data, save + 1, pieces, channel, held, G, BLOCK)
                tl.store(saved + dim * _SLAB, state, held & is_key)


def scan(
    device: Device, layer: StateLayer, batch: DeviceBatch, node: Scan, x: Tensor, q: Tensor, k: Tensor,
    dt: Tensor, beta: Tensor | None, dt_bias: Tensor, rates: Tensor, skip: Tensor | None,
) -> Tensor:  # fmt: skip
    heads = ScanShape(
        node.heads, k.shape[1] // node.key_size, node.key_size, node.width // node.heads, node.tiled,
        *(0 if arg is None else arg.stride(0) for arg in (x, q, k, dt, beta)),
    )  # fmt: skip
    out, factors = x.new_empty(x.shape), x.new_empty((len(x), heads.count, 3))
    dims = triton.next_power_of_2(heads.key_size)
    device.launch(
        _scan_factors, (len(x) // _ROWS, heads.count), q, k, dt, beta, dt_bias, rates, factors, H=heads,
        DIMS=dims, ROWS=_ROWS,
    )  # fmt: skip
    device.launch(
        _scan, (triton.cdiv(heads.value_size, SLAB), heads.count, batch.size.sequences), x, q, k, factors,
        skip, out, batch.sequences, batch.heap, layer.data, layer.first_piece, G=layer.group,
        BLOCK=layer.data.stride(0), COLUMNS=layer.columns, H=heads, DELTA=beta is not None, DIMS=dims,
        warps=2,
    )  # fmt: skip
    return out
