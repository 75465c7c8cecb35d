"""Causal attention over the paged cache: one kernel for prefill and decode.

Keys are cut into segments at absolute positions, and a segment into tiles of a fixed size. A segment gives
each query a partial result, and partials are folded in ascending order: by the program that made them when it
has them all, and otherwise by `_merge`. Both use `_fold`, for which an empty partial is the identity.

Decode has a narrow tile of queries, and prefill a wide one. No sum's order depends on how warps share a tile.
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.ops import Attention
from baton_kernels.triton.batch import SEGMENT, Batch, Tiling
from baton_kernels.triton.cache import Layer, Slabs, block_of, slab_offset
from baton_kernels.triton.chain import await_inputs, start_next
from baton_kernels.triton.codes import decode
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot
from baton_kernels.triton.elementwise import LOG2E

_SLAB, _SEGMENT, _LOG2E = tl.constexpr(SLAB), tl.constexpr(SEGMENT), tl.constexpr(LOG2E)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty partial folds without NaN
_NARROW, _WIDE = 16, 64  # queries in a tile
_FEW_ROWS = 16  # in a step that cannot fill the card, so that a program's latency counts
_MERGED = 4  # heads in a program
_PARTIAL_BYTES, _MAX_SLOTS = 128 << 20, 4096
# A value's scale times this is about as large as the value, so weights that carry it stay in their range.
_LARGE_CODE = MappingProxyType({"int8": 64.0, "fp8_e4m3": 256.0, "fp8_e5m2": 32768.0})


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, values: tl.tuple, added_peak: tl.tensor, added_total: tl.tensor,
    added_values: tl.tuple,
) -> tl.tuple:  # fmt: skip
    higher = tl.maximum(peak, added_peak)
    keep = tl.where(peak == higher, 1.0, tl.exp2(peak - higher))
    take = tl.where(added_peak == higher, 1.0, tl.exp2(added_peak - higher))
    folded: tl.tuple = ()
    for part in tl.static_range(len(values)):
        folded += (values[part] * keep[:, None] + added_values[part] * take[:, None],)
    return higher, total * keep + added_total * take, folded


@triton.jit
def _finish(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, sinks: tl.tensor, head: tl.tensor,
    present: tl.tensor, LARGE_CODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, present, 0.0) * _LOG2E - peak)
    return values * tl.div_rn(1 / LARGE_CODE, total)[:, None]


@triton.jit
def _block_ids(
    table: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """For each slab of a tile of keys, the block that holds it."""
    blocks: tl.tuple = ()
    for number in tl.static_range(KEYS // _SLAB):
        first = start + number * _SLAB
        blocks += (block_of(table, first, (first < end) & (first + _SLAB > begin), S),)
    return blocks


@triton.jit
def _slabs(
    blocks: tl.tuple, start: tl.tensor, head: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """For each key of a tile, where its slab starts."""
    offsets = tl.zeros((KEYS,), tl.int64)
    for number in tl.static_range(KEYS // _SLAB):
        own = slab_offset(blocks[number], start + number * _SLAB, head, S)
        offsets = tl.where(tl.arange(0, KEYS) // _SLAB == number, own, offsets)
    return offsets


@triton.jit
def _read(
    rows: tl.tensor, held: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, DIMS: tl.constexpr,
    dtype: tl.constexpr, S: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`DIMS` of each key or value, without its scale. 8-bit codes come as the even and the odd dimensions."""
    if S.scaled:
        at = first // 2 + tl.arange(0, DIMS // 2)[None, :]
        words = tl.load(rows.to(tl.pointer_type(tl.int16))[:, None] + at, held[:, None] & (at < SIZE // 2), 0)
        parts = decode(words, tl.constexpr(S.dtype), dtype, PTX)
    else:
        at = first + tl.arange(0, DIMS)[None, :]
        parts = (tl.load(rows[:, None] + at, held[:, None] & (at < SIZE), 0.0),)
    return parts


@triton.jit
def _read_queries(
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, DIMS: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """In the same parts as the keys."""
    dim = first + tl.arange(0, DIMS)[None, :]
    q = tl.load(rows[:, None] + dim, present[:, None] & (dim < S.key_size), 0.0)
    if S.scaled:  # noqa: SIM108
        parts = tl.split(tl.reshape(q, (q.shape[0], DIMS // 2, 2)))
    else:
        parts = (q,)
    return parts


@triton.jit
def _add_scores(scores: tl.tensor, q: tl.tuple, k: tl.tuple) -> tl.tensor:
    for part in tl.static_range(len(k)):
        scores = dot(q[part], tl.trans(k[part]), scores)
    return scores


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    """In a fixed tree of pairs, where the order of `tl.sum` depends on which threads hold the terms."""
    x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)  # a thread holds neighbours
    for _ in tl.static_range(6):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.sum(x, 1)


@triton.jit
def _empty(ROWS: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """The partial result of no keys."""
    values = (tl.zeros((ROWS, DIMS // PARTS), tl.float32),) * PARTS
    return tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), values


@triton.jit(do_not_specialize=["column", "window"])
def _attend(
    queries: tl.tensor, items: tl.tensor, tables: tl.tensor, heap: tl.tensor, data: tl.tensor,
    sinks: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor, out: tl.tensor, column: tl.tensor,
    window: tl.tensor, S: tl.constexpr, GQA: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr, LARGE_CODE: tl.constexpr, STAGES: tl.constexpr,
    PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For each of its items: the queries of a tile that share a KV head, and a slice of their values."""
    SHARE: tl.constexpr = min(GQA, ROWS)  # query heads in a tile
    SHARES: tl.constexpr = (GQA + SHARE - 1) // SHARE
    PARTS: tl.constexpr = 1 + S.scaled
    KEY_ROW: tl.constexpr = S.key_row
    dtype: tl.constexpr = queries.dtype.element_ty
    kv_head, token = tl.program_id(0) // SHARES, tl.arange(0, ROWS) // SHARE
    member = tl.program_id(0) % SHARES * SHARE + tl.arange(0, ROWS) % SHARE
    head, first_value = kv_head * GQA + member, tl.program_id(2) * VALUE_DIMS
    start_next(PDL)
    # What the compiler would hoist out of this loop takes registers that a wide tile's keys need.
    for index in tl.range(tl.program_id(1), tl.load(items + 1), tl.num_programs(1), disable_licm=ROWS > 16):
        item = heap + tl.load(items) + 7 * index
        count, position = tl.load(item + 1), tl.load(item + 2)
        table = heap + tl.load(tables + tl.load(item + 3)) + column
        present = (token < count) & (member < GQA)
        query = (tl.load(item) + token) * (S.heads * GQA) + head
        begin = tl.maximum(tl.load(item + 4), position - window + 1)
        end = tl.minimum(tl.load(item + 5), position + count)
        first = begin // KEYS * KEYS
        blocks = _block_ids(table, first, begin, end, S, KEYS)
        await_inputs(PDL)  # the host wrote all that was read so far
        own_queries = queries + query.to(tl.int64) * S.key_size
        if S.key_row <= DIMS:
            q = _read_queries(own_queries, present, 0, DIMS, S)

        peak, total, values = _empty(ROWS, VALUE_DIMS, PARTS)
        own_peak, own_total, own_values = _empty(ROWS, VALUE_DIMS, PARTS)  # of the current segment
        for start in tl.range(first, end, KEYS, num_stages=STAGES):
            # No other slot is read: its block may be gone, or hold an earlier owner's NaN.
            key, slot = start + tl.arange(0, KEYS), tl.arange(0, KEYS) % _SLAB
            held = (key >= begin) & (key < end)
            slab = data + _slabs(blocks, start, kv_head, S, KEYS)
            blocks = _block_ids(table, start + KEYS, begin, end, S, KEYS)  # a tile ahead, so nothing waits
            keys, scores = slab + slot * S.key_row, tl.zeros((ROWS, KEYS), tl.float32)
            if S.key_row <= DIMS:
                scores = _add_scores(scores, q, _read(keys, held, 0, KEY_ROW, DIMS, dtype, S, PTX))
            else:
                for at in range(0, S.key_row, DIMS):
                    some = _read_queries(own_queries, present, at, DIMS, S)
                    scores = _add_scores(scores, some, _read(keys, held, at, KEY_ROW, DIMS, dtype, S, PTX))
            if S.scaled:
                scales = (slab + S.scales_at).to(tl.pointer_type(tl.float32)) + slot
                both = tl.load(scales[:, None] + _SLAB * tl.arange(0, 2)[None, :], held[:, None], 0.0)
                key_scales, value_scales = tl.split(both)
                scores *= key_scales[None, :]
            if (start + KEYS > position) | (start < position + count - window):
                age = (position - start + token)[:, None] - tl.arange(0, KEYS)[None, :]
                scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            higher = tl.maximum(own_peak, tl.max(scores, 1))
            keep = tl.where(own_peak == higher, 1.0, tl.exp2(own_peak - higher))
            weights = tl.exp2(scores - higher[:, None])
            own_peak, own_total = higher, own_total * keep + _row_sums(weights)
            if S.scaled:
                weights *= (value_scales * LARGE_CODE)[None, :]
            place = slab + _SLAB * S.key_row + slot * S.value_row
            v = _read(place, held, first_value, tl.constexpr(S.value_row), VALUE_DIMS, dtype, S, PTX)
            added: tl.tuple = ()
            for part in tl.static_range(PARTS):
                added += (dot(weights.to(dtype), v[part], own_values[part] * keep[:, None]),)
            own_values = added
            if (start + KEYS) // _SEGMENT > start // _SEGMENT:
                peak, total, values = _fold(peak, total, values, own_peak, own_total, own_values)
                own_peak, own_total, own_values = _empty(ROWS, VALUE_DIMS, PARTS)
        peak, total, values = _fold(peak, total, values, own_peak, own_total, own_values)

        joined = tl.interleave(values[0], values[1]) if S.scaled else values[0]
        value_dim = first_value + tl.arange(0, VALUE_DIMS)[None, :]
        written = present[:, None] & (value_dim < S.value_size)
        partial_slot = tl.load(item + 6)
        if partial_slot < 0:
            results = _finish(peak, total, joined, sinks, head, present, LARGE_CODE).to(out.dtype.element_ty)
            tl.store(out + query.to(tl.int64)[:, None] * S.value_size + value_dim, results, written)
        else:
            partial = (partial_slot + token) * (S.heads * GQA) + head
            tl.store(partials + partial[:, None] * S.value_size + value_dim, joined, written)
            tl.store(softmaxes + 2 * partial, peak, present)
            tl.store(softmaxes + 2 * partial + 1, total, present)
    if tl.program_id(1) == 0:  # even with no items, the kernel must not end before the earlier ones
        await_inputs(PDL)


@triton.jit
def _merge(
    merges: tl.tensor, heap: tl.tensor, sinks: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    LARGE_CODE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    start_next(PDL)
    head, dim = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    present = (head < HEADS)[:, None] & (dim < SIZE)
    for index in range(tl.program_id(0), tl.load(merges + 1), tl.num_programs(0)):
        merge = heap + tl.load(merges) + 4 * index
        row, first, stride, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
        await_inputs(PDL)
        peak, total, values = _empty(AT_ONCE, DIMS, 1)
        for part in tl.range(count, num_stages=4):
            partial = (first + part * stride) * HEADS + head
            added_peak = tl.load(softmaxes + 2 * partial, head < HEADS, 0.0)
            added_total = tl.load(softmaxes + 2 * partial + 1, head < HEADS, 1.0)
            added_values = tl.load(partials + partial[:, None] * SIZE + dim, present, 0.0)
            peak, total, values = _fold(peak, total, values, added_peak, added_total, (added_values,))
        results = _finish(peak, total, values[0], sinks, head, head < HEADS, LARGE_CODE).to(
            out.dtype.element_ty
        )
        tl.store(out + (row.to(tl.int64) * HEADS + head)[:, None] * SIZE + dim, results, present)
    if tl.program_id(0) == 0:
        await_inputs(PDL)


class _Tile(NamedTuple):
    queries: int
    warps: int
    stages: int
    value_dims: int  # in a program
    # The order of the sums depends on these two, so all of a layer's tiles share them.
    key_dims: int  # that are multiplied at a time
    keys: int


def _dims(size: int) -> int:
    return max(32, int(triton.next_power_of_2(size)))


def _tile(device: Device, slabs: Slabs, dtype: torch.dtype, queries: int, is_few: bool) -> _Tile:
    """For items of up to this many queries. The larger tiles spill registers on any card but a Hopper."""
    head, values = _dims(slabs.key_row), _dims(slabs.value_row)
    if dtype == torch.float32:
        return _Tile(_NARROW, 4, 1, min(values, 128), key_dims=32, keys=32)
    most = 256 if device.is_hopper else 128
    key_dims = head if head <= most else 64
    keys = 64 if device.is_hopper or (key_dims == head and not slabs.scaled) else 32
    stages = 3 if head < most and not slabs.scaled else 2
    if queries > _NARROW:
        height = 2 * _WIDE if device.is_hopper and queries > _WIDE else _WIDE
        return _Tile(height, height // 16, stages, min(values, 128), key_dims, keys)
    values = min(values, most if key_dims >= values else 128)
    return _Tile(_NARROW, 4 if is_few or values > 128 else 2, stages if is_few else 2, values, key_dims, keys)


def tiling(device: Device, nodes: Sequence[Attention], dtype: torch.dtype) -> Tiling:
    """One for all of a model's layers. float32 has no matrix unit that could fill a wide tile."""
    gqa, width = (max(each, default=1) for each in ([n.gqa for n in nodes], [n.width for n in nodes]))
    slots, narrow = min(_MAX_SLOTS, _PARTIAL_BYTES // (4 * width)), max(1, _NARROW // gqa)
    # Larger heads leave room for only one program on a multiprocessor, so that gets twice the warps.
    doubled = device.is_hopper and any(node.kv.head_size > 128 for node in nodes)
    return Tiling(narrow, 0 if dtype == torch.float32 else max(1, _WIDE * (1 + doubled) // gqa), slots)


def attend(
    device: Device, layer: Layer, batch: Batch, tiling: Tiling, queries: Tensor, window: int | None,
    sinks: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    slabs, rows = layer.slabs, len(queries)
    heads, large_code = queries.shape[1] // slabs.key_size, _LARGE_CODE.get(slabs.dtype, 1.0)
    gqa, out = heads // slabs.heads, queries.new_empty((rows, heads * slabs.value_size), dtype=dtype)
    partials = queries.new_empty((tiling.slots, heads, slabs.value_size), dtype=torch.float32)
    softmaxes = partials.new_empty((tiling.slots, heads, 2))
    # Programs take items in turn, so any number of them does the work. The interpreter pays for each.
    fewest = 64 if device.is_card else 1
    kinds = [(batch.narrow, tiling.narrow, batch.size.sequences)]
    if tiling.has_wide(batch.size):
        kinds.append((batch.wide, tiling.wide, rows // tiling.wide + 1))
    for items, tokens, expected in kinds:
        tile = _tile(device, slabs, queries.dtype, tokens * gqa, rows <= _FEW_ROWS or batch.size.one_tile)
        programs = max(fewest, expected) if device.is_card else fewest
        grid = (
            slabs.heads * triton.cdiv(gqa, tile.queries),
            programs,
            triton.cdiv(slabs.value_row, tile.value_dims),
        )
        device.launch(
            _attend, grid, queries, items, batch.tables[layer.table], batch.heap, layer.data, sinks, partials,
            softmaxes, out, layer.column, window or 2**30, S=slabs, GQA=gqa, ROWS=tile.queries,
            KEYS=tile.keys, DIMS=tile.key_dims, VALUE_DIMS=tile.value_dims, LARGE_CODE=large_code,
            STAGES=tile.stages, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
    device.launch(
        _merge, (min(rows, fewest), triton.cdiv(heads, _MERGED)), batch.merges, batch.heap, sinks, partials,
        softmaxes, out, HEADS=heads, SIZE=slabs.value_size, DIMS=_dims(slabs.value_row), AT_ONCE=_MERGED,
        LARGE_CODE=large_code,
    )  # fmt: skip
    return out
