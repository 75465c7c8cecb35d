"""Causal attention over the paged cache: one kernel for prefill and decode.

Keys are cut into segments at absolute positions, and a segment into tiles of a fixed size. A segment gives
each query a partial result, and partials are folded in ascending order: by the program that made them when it
has them all, and otherwise by `_merge`. Both use `_fold`, for which an empty partial is the identity.

A warp has 16 queries in a narrow tile and in a wide one, so that both sum a row in the same order.
"""

from collections.abc import Sequence
from types import MappingProxyType

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.ops import Attention
from baton_kernels.triton.batch import SEGMENT, Batch, Tiling
from baton_kernels.triton.cache import Layer, locate
from baton_kernels.triton.codes import decode
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot

LOG2E = 1.4426950408889634  # queries come scaled by it, since the softmax takes powers of two
_SLAB, _SEGMENT, _LOG2E = tl.constexpr(SLAB), tl.constexpr(SEGMENT), tl.constexpr(LOG2E)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty partial folds without NaN
_NARROW, _WIDE, _FLOAT32_ROWS = 64, 128, 16  # queries in a tile
_MOST_DIMS = 128  # that a program holds of a head
_MERGED = 4  # heads in a program
_PARTIAL_BYTES, _MOST_SLOTS = 128 << 20, 4096
# A value's scale times this is about as large as the value, so weights that carry it stay in their range.
_LARGE_CODE = MappingProxyType({"int8": 64.0, "fp8_e4m3": 256.0, "fp8_e5m2": 32768.0})


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, added_peak: tl.tensor, added_total: tl.tensor,
    added_values: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    higher = tl.maximum(peak, added_peak)
    keep = tl.where(peak == higher, 1.0, tl.exp2(peak - higher))
    take = tl.where(added_peak == higher, 1.0, tl.exp2(added_peak - higher))
    return higher, total * keep + added_total * take, values * keep[:, None] + added_values * take[:, None]


@triton.jit
def _finish(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, sinks: tl.tensor, head: tl.tensor,
    present: tl.tensor, LARGE_CODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, present, 0.0) * _LOG2E - peak)
    return values * tl.div_rn(1 / LARGE_CODE, total)[:, None]


@triton.jit(do_not_specialize=["column", "window"])
def _attend(
    queries: tl.tensor, items: tl.tensor, tables: tl.tensor, heap: tl.tensor, data: tl.tensor,
    sinks: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor, out: tl.tensor, column: tl.tensor,
    window: tl.tensor, S: tl.constexpr, GQA: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr, LARGE_CODE: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """For each of its items: the queries of a tile that share a KV head, and a slice of their values."""
    SHARE: tl.constexpr = min(GQA, ROWS)  # query heads in a tile
    SHARES: tl.constexpr = (GQA + SHARE - 1) // SHARE
    dtype: tl.constexpr = queries.dtype.element_ty
    kv_head, token = tl.program_id(1) // SHARES, tl.arange(0, ROWS) // SHARE
    member = tl.program_id(1) % SHARES * SHARE + tl.arange(0, ROWS) % SHARE
    head, dim = kv_head * GQA + member, tl.arange(0, DIMS)[None, :]
    value_dim = tl.program_id(2) * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
    for index in range(tl.program_id(0), tl.load(items + 1), tl.num_programs(0)):
        item = heap + tl.load(items) + 7 * index
        count, position = tl.load(item + 1), tl.load(item + 2)
        table = heap + tl.load(tables + tl.load(item + 3)) + column
        present = (token < count) & (member < GQA)
        query = (tl.load(item) + token) * (S.heads * GQA) + head
        own_queries = queries + query.to(tl.int64)[:, None] * S.key_size + dim
        if S.key_row <= DIMS:
            q = tl.load(own_queries, present[:, None] & (dim < S.key_size), 0.0)
        begin = tl.maximum(tl.load(item + 4), position - window + 1)
        end = tl.minimum(tl.load(item + 5), position + count)

        peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.full((ROWS,), 0, tl.float32)
        values = tl.full((ROWS, VALUE_DIMS), 0, tl.float32)
        for segment in range(begin // _SEGMENT * _SEGMENT, end, _SEGMENT):
            own_peak, own_total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.full((ROWS,), 0, tl.float32)
            own_values = tl.full((ROWS, VALUE_DIMS), 0, tl.float32)
            first = tl.maximum(segment, begin // KEYS * KEYS)
            for start in range(first, tl.minimum(segment + _SEGMENT, end), KEYS):
                # No other slot is read: its block may be gone, or hold an earlier owner's NaN.
                key, slot = start + tl.arange(0, KEYS), tl.arange(0, KEYS) % _SLAB
                held = (key >= begin) & (key < end)
                slab = locate(data, table, key, kv_head, held, S)
                keys, scores = (slab + slot * S.key_row)[:, None] + dim, tl.full((ROWS, KEYS), 0, tl.float32)
                if S.key_row <= DIMS:
                    k = tl.load(keys, held[:, None] & (dim < S.key_row), 0)
                    scores = dot(q, tl.trans(decode(k, tl.constexpr(S.dtype), NATIVE, dtype)), scores)
                else:
                    for at in range(0, S.key_row, DIMS):
                        part = tl.load(own_queries + at, present[:, None] & (at + dim < S.key_size), 0.0)
                        k = tl.load(keys + at, held[:, None] & (at + dim < S.key_row), 0)
                        scores = dot(part, tl.trans(decode(k, tl.constexpr(S.dtype), NATIVE, dtype)), scores)
                if S.scaled:
                    scales = (slab + S.scales_at).to(tl.pointer_type(tl.float32)) + slot
                    scores *= tl.load(scales, held, 0.0)[None, :]
                if (start + KEYS > position) | (start < position + count - window):
                    age = (position - start + token)[:, None] - tl.arange(0, KEYS)[None, :]
                    scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
                higher = tl.maximum(own_peak, tl.max(scores, 1))
                keep = tl.where(own_peak == higher, 1.0, tl.exp2(own_peak - higher))
                weights = tl.exp2(scores - higher[:, None])
                own_peak, own_total = higher, own_total * keep + tl.sum(weights, 1)
                if S.scaled:
                    weights *= (tl.load(scales + _SLAB, held, 0.0) * LARGE_CODE)[None, :]
                place = (slab + _SLAB * S.key_row + slot * S.value_row)[:, None] + value_dim
                v = decode(
                    tl.load(place, held[:, None] & (value_dim < S.value_row), 0),
                    tl.constexpr(S.dtype),
                    NATIVE,
                    dtype,
                )
                own_values = dot(weights.to(dtype), v, own_values * keep[:, None])
            peak, total, values = _fold(peak, total, values, own_peak, own_total, own_values)

        written = present[:, None] & (value_dim < S.value_size)
        if tl.load(item + 6) < 0:
            results = _finish(peak, total, values, sinks, head, present, LARGE_CODE).to(out.dtype.element_ty)
            tl.store(out + query.to(tl.int64)[:, None] * S.value_size + value_dim, results, written)
        else:
            partial = (tl.load(item + 6) + token) * (S.heads * GQA) + head
            tl.store(partials + partial[:, None] * S.value_size + value_dim, values, written)
            tl.store(softmaxes + 2 * partial, peak, present)
            tl.store(softmaxes + 2 * partial + 1, total, present)


@triton.jit
def _merge(
    merges: tl.tensor, heap: tl.tensor, sinks: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    LARGE_CODE: tl.constexpr,
) -> None:  # fmt: skip
    head, dim = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    present = (head < HEADS)[:, None] & (dim < SIZE)
    for index in range(tl.program_id(0), tl.load(merges + 1), tl.num_programs(0)):
        merge = heap + tl.load(merges) + 4 * index
        first, stride = tl.load(merge + 1), tl.load(merge + 2)
        peak, total = tl.full((AT_ONCE,), _NO_PEAK, tl.float32), tl.full((AT_ONCE,), 0, tl.float32)
        values = tl.full((AT_ONCE, DIMS), 0, tl.float32)
        for part in tl.range(tl.load(merge + 3), num_stages=4):
            partial = (first + part * stride) * HEADS + head
            added_peak = tl.load(softmaxes + 2 * partial, head < HEADS, 0.0)
            added_total = tl.load(softmaxes + 2 * partial + 1, head < HEADS, 1.0)
            added_values = tl.load(partials + partial[:, None] * SIZE + dim, present, 0.0)
            peak, total, values = _fold(peak, total, values, added_peak, added_total, added_values)
        results = _finish(peak, total, values, sinks, head, head < HEADS, LARGE_CODE).to(out.dtype.element_ty)
        tl.store(out + (tl.load(merge).to(tl.int64) * HEADS + head)[:, None] * SIZE + dim, results, present)


def tiling(device: Device, nodes: Sequence[Attention], dtype: torch.dtype) -> Tiling:
    """One for all of a model's layers. float32 has no matrix unit that could fill a wide tile."""
    gqa, width = (max(each, default=1) for each in ([n.gqa for n in nodes], [n.width for n in nodes]))
    slots = min(_MOST_SLOTS, _PARTIAL_BYTES // (4 * width))
    if dtype == torch.float32:
        return Tiling(max(1, _FLOAT32_ROWS // gqa), 0, slots)
    return Tiling(max(1, _NARROW // gqa), max(1, _WIDE // gqa) if device.has_large_tiles else 0, slots)


def attend(
    device: Device, layer: Layer, batch: Batch, tiling: Tiling, queries: Tensor, window: int | None,
    sinks: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    slabs, rows, single = layer.slabs, len(queries), queries.dtype == torch.float32
    heads, large_code = queries.shape[1] // slabs.key_size, _LARGE_CODE.get(slabs.dtype, 1.0)
    gqa, out = heads // slabs.heads, queries.new_empty((rows, heads * slabs.value_size), dtype=dtype)
    partials = queries.new_empty((tiling.slots, heads, slabs.value_size), dtype=torch.float32)
    softmaxes = partials.new_empty((tiling.slots, heads, 2))
    dims, value_dims = (triton.next_power_of_2(size) for size in (slabs.key_row, slabs.value_row))
    key_slice, value_slice = dims if dims <= _MOST_DIMS else 64, min(value_dims, _MOST_DIMS)
    # Programs take items in turn, so any number of them does the work. The interpreter pays for each.
    fewest = 64 if device.is_card else 1
    kinds = [(batch.narrow, _FLOAT32_ROWS if single else _NARROW, batch.size.sequences)]
    if tiling.has_wide(batch.size):
        kinds.append((batch.wide, _WIDE, rows // tiling.wide + 1))
    for items, tile, expected in kinds:
        programs = max(fewest, expected) if device.is_card else fewest
        grid = programs, slabs.heads * triton.cdiv(gqa, tile), triton.cdiv(slabs.value_row, value_slice)
        device.launch(
            _attend, grid, queries, items, batch.tables[layer.table], batch.heap, layer.data, sinks, partials,
            softmaxes, out, layer.column, window or 2**30, S=slabs, GQA=gqa, ROWS=tile,
            KEYS=32 if single else 64, DIMS=min(key_slice, 32) if single else key_slice,
            VALUE_DIMS=value_slice, LARGE_CODE=large_code, NATIVE=device.converts_fp8,
            warps=max(4, tile // 16), stages=1 if single else 3,
        )  # fmt: skip
    device.launch(
        _merge, (min(rows, fewest), triton.cdiv(heads, _MERGED)), batch.merges, batch.heap, sinks, partials,
        softmaxes, out, HEADS=heads, SIZE=slabs.value_size, DIMS=value_dims, AT_ONCE=_MERGED,
        LARGE_CODE=large_code,
    )  # fmt: skip
    return out
