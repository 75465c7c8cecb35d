"""Causal paged attention with an online softmax and split-KV. Prefill and decode share one kernel.

Keys are cut into segments at absolute positions, and segments into fixed-size tiles. Each segment gives a
query a partial result (max, sum, accumulator), and partials are folded in ascending order: inside `_attend`
if one program has them all, and otherwise by `_merge`. Both use `_fold`, so splitting changes no bit.

Decode uses a narrow tile of queries and prefill a wide one. No sum's order depends on how warps share a tile.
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
from baton_kernels.triton.batch import SEGMENT, DeviceBatch, Tiling
from baton_kernels.triton.cache import KVLayer, Slabs, block_of, slab_offset
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot
from baton_kernels.triton.elementwise import LOG2E
from baton_kernels.triton.kv_quant import codes_to_floats
from baton_kernels.triton.pdl import await_inputs, launch_dependents

_SLAB, _SEGMENT, _LOG2E = tl.constexpr(SLAB), tl.constexpr(SEGMENT), tl.constexpr(LOG2E)
_NO_MAX = tl.constexpr(-1e30)  # finite, so that an empty partial folds without NaN
_NARROW, _WIDE = 16, 64  # queries per tile
_FEW_ROWS = 16  # a step this small cannot fill the GPU, so each program's latency matters
_MERGED = 4  # heads per `_merge` program
_PARTIAL_BYTES, _MAX_SLOTS = 128 << 20, 4096
# V's scales are folded into the softmax weights. This factor keeps the product in the range of 16-bit floats.
_LARGE_CODE = MappingProxyType({"int8": 64.0, "fp8_e4m3": 256.0, "fp8_e5m2": 32768.0})


@triton.jit
def _fold(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tuple, new_max: tl.tensor, new_sum: tl.tensor,
    new_acc: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """Combine two partial results of the online softmax. An empty partial is the identity."""
    higher = tl.maximum(row_max, new_max)
    old_scale, new_scale = tl.exp2(row_max - higher), tl.exp2(new_max - higher)
    folded: tl.tuple = ()
    for part in tl.static_range(len(acc)):
        folded += (tl.fma(new_acc[part], new_scale[:, None], acc[part] * old_scale[:, None]),)
    return higher, row_sum * old_scale + new_sum * new_scale, folded


@triton.jit
def _finish(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, sinks: tl.tensor, head: tl.tensor,
    present: tl.tensor, LARGE_CODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if sinks is not None:
        row_sum += tl.exp2(tl.load(sinks + head, present, 0.0) * _LOG2E - row_max)
    return acc * tl.div_rn(1 / LARGE_CODE, row_sum)[:, None]


@triton.jit
def _block_ids(
    table: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """Load the id of the block that holds each 16-token slab of a tile of keys."""
    blocks: tl.tuple = ()
    for number in tl.static_range(KEYS // _SLAB):
        first = start + number * _SLAB
        blocks += (block_of(table, first, (first < end) & (first + _SLAB > begin), S),)
    return blocks


@triton.jit
def _slab_offsets(
    blocks: tl.tuple, start: tl.tensor, head: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """For each key of a tile, compute the offset of its slab."""
    offsets = tl.zeros((KEYS,), tl.int64)
    for number in tl.static_range(KEYS // _SLAB):
        offset = slab_offset(blocks[number], start + number * _SLAB, head, S)
        offsets = tl.where(tl.arange(0, KEYS) // _SLAB == number, offset, offsets)
    return offsets


@triton.jit
def _read(
    rows: tl.tensor, held: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, DIMS: tl.constexpr,
    dtype: tl.constexpr, S: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load `DIMS` dimensions of each key or value, unscaled. 8-bit KV comes in two parts: even and odd."""
    held = True if held is None else held[:, None]
    if S.scaled:
        at = first // 2 + tl.arange(0, DIMS // 2)[None, :]
        words = tl.load(rows.to(tl.pointer_type(tl.int16))[:, None] + at, (at < SIZE // 2) & held, 0)
        parts = codes_to_floats(words, tl.constexpr(S.dtype), dtype, PTX)
    else:
        at = first + tl.arange(0, DIMS)[None, :]
        parts = (tl.load(rows[:, None] + at, (at < SIZE) & held, 0.0),)
    return parts


@triton.jit
def _read_queries(
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, DIMS: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Load queries, split into the same parts as `_read` splits the keys."""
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
    """Sum each row in a fixed pairwise tree. The order of `tl.sum` would depend on the thread layout."""
    x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)  # neighbours are in the same thread
    for _ in tl.static_range(6):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.sum(x, 1)


@triton.jit
def _empty(ROWS: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Return the partial result over no keys: the max, the sum and the accumulator."""
    values = (tl.zeros((ROWS, DIMS // PARTS), tl.float32),) * PARTS
    return tl.full((ROWS,), _NO_MAX, tl.float32), tl.zeros((ROWS,), tl.float32), values


@triton.jit
def _keys_ahead(image_rows_left: tl.tensor) -> tl.tensor:
    """Load how many later keys a query sees, which are the rest of its image."""
    return tl.maximum(tl.load(image_rows_left) - 1, 0)


@triton.jit(do_not_specialize=["column", "window"])
def _attend(
    queries: tl.tensor, items: tl.tensor, tables: tl.tensor, heap: tl.tensor, data: tl.tensor,
    sinks: tl.tensor, partials: tl.tensor, stats: tl.tensor, out: tl.tensor, column: tl.tensor,
    window: tl.tensor, image_rows_left: tl.tensor, S: tl.constexpr, GQA: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, VALUE_DIMS: tl.constexpr, LARGE_CODE: tl.constexpr,
    STAGES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for each work item of this program: a tile of queries on one KV head, and a slice of V.

    If `image_rows_left` is None, whole-image attention is compiled out.
    """
    SHARE: tl.constexpr = min(GQA, ROWS)  # query heads in a tile
    SHARES: tl.constexpr = (GQA + SHARE - 1) // SHARE
    PARTS: tl.constexpr = 1 + S.scaled
    KEY_ROW: tl.constexpr = S.key_row
    dtype: tl.constexpr = queries.dtype.element_ty
    kv_head, token = tl.program_id(0) // SHARES, tl.arange(0, ROWS) // SHARE
    member = tl.program_id(0) % SHARES * SHARE + tl.arange(0, ROWS) % SHARE
    head, first_value = kv_head * GQA + member, tl.program_id(2) * VALUE_DIMS
    launch_dependents(PDL)
    # Hoisting invariants out of this loop would take registers that a wide tile needs for its keys.
    for index in tl.range(tl.program_id(1), tl.load(items + 1), tl.num_programs(1), disable_licm=ROWS > 16):
        item = heap + tl.load(items) + 7 * index
        count, position = tl.load(item + 1), tl.load(item + 2)
        table = heap + tl.load(tables + tl.load(item + 3)) + column
        present = (token < count) & (member < GQA)
        query = (tl.load(item) + token) * (S.heads * GQA) + head
        begin = tl.maximum(tl.load(item + 4), position - window + 1)
        end = position + count
        if image_rows_left is not None:
            end += _keys_ahead(image_rows_left + tl.load(item) + count - 1)
            ahead = _keys_ahead(image_rows_left + tl.load(item) + tl.minimum(token, count - 1))
        end = tl.minimum(tl.load(item + 5), end)
        first = begin // KEYS * KEYS
        blocks = _block_ids(table, first, begin, end, S, KEYS)
        await_inputs(PDL)  # everything read above was written by the host, not by a kernel
        q_rows = queries + query.to(tl.int64) * S.key_size
        if S.key_row <= DIMS:
            q = _read_queries(q_rows, present, 0, DIMS, S)

        row_max, row_sum, acc = _empty(ROWS, VALUE_DIMS, PARTS)
        seg_max, seg_sum, seg_acc = _empty(ROWS, VALUE_DIMS, PARTS)  # the current segment's
        # With 8-bit KV, the tallest tile has no registers left for hoisted invariants here either.
        for start in tl.range(first, end, KEYS, num_stages=STAGES, disable_licm=ROWS > 64 and S.scaled):
            # Slots outside [begin, end) may hold stale NaNs, so their scores and values are masked.
            key, slot = start + tl.arange(0, KEYS), tl.arange(0, KEYS) % _SLAB
            held = (key - begin).to(tl.uint32) < (end - begin).to(tl.uint32)
            slab = data + _slab_offsets(blocks, start, kv_head, S, KEYS)
            blocks = _block_ids(table, start + KEYS, begin, end, S, KEYS)  # prefetch the next tile's ids
            keys, scores = slab + slot * S.key_row, tl.zeros((ROWS, KEYS), tl.float32)
            if S.key_row <= DIMS:
                scores = _add_scores(scores, q, _read(keys, None, 0, KEY_ROW, DIMS, dtype, S, PTX))
            else:
                for at in range(0, S.key_row, DIMS):
                    q_part = _read_queries(q_rows, present, at, DIMS, S)
                    scores = _add_scores(scores, q_part, _read(keys, None, at, KEY_ROW, DIMS, dtype, S, PTX))
            if S.scaled:
                scales = (slab + S.scales_at).to(tl.pointer_type(tl.float32)) + slot
                both = tl.load(scales[:, None] + _SLAB * tl.arange(0, 2)[None, :], held[:, None], 0.0)
                key_scales, value_scales = tl.split(both)
                scores *= key_scales[None, :]
            if (start + KEYS > position) | (start < position + count - window):
                age = (position - start + token)[:, None] - tl.arange(0, KEYS)[None, :]
                is_seen = age.to(tl.uint32) < window.to(tl.uint32)
                if image_rows_left is not None:
                    is_seen |= (age < 0) & (age >= -ahead[:, None])
                scores = tl.where(is_seen, scores, float("-inf"))
            if (start > first) & (start & (_SEGMENT.value - 1) == 0):
                row_max, row_sum, acc = _fold(row_max, row_sum, acc, seg_max, seg_sum, seg_acc)
                # The rescaling below then clears the rest. Zeroing it here would serialize the `wgmma`s.
                seg_max = tl.full((ROWS,), _NO_MAX, tl.float32)
            higher = tl.maximum(seg_max, tl.max(scores, 1))
            rescale = tl.exp2(seg_max - higher)
            weights = tl.exp2(scores - higher[:, None])
            seg_max, seg_sum = higher, seg_sum * rescale + _row_sums(weights)
            if S.scaled:
                weights *= (value_scales * LARGE_CODE)[None, :]
            place = slab + _SLAB * S.key_row + slot * S.value_row
            v = _read(place, held, first_value, tl.constexpr(S.value_row), VALUE_DIMS, dtype, S, PTX)
            new_acc: tl.tuple = ()
            for part in tl.static_range(PARTS):
                new_acc += (dot(weights.to(dtype), v[part], seg_acc[part] * rescale[:, None]),)
            seg_acc = new_acc
        row_max, row_sum, acc = _fold(row_max, row_sum, acc, seg_max, seg_sum, seg_acc)

        joined = tl.interleave(acc[0], acc[1]) if S.scaled else acc[0]
        value_dim = first_value + tl.arange(0, VALUE_DIMS)[None, :]
        written = present[:, None] & (value_dim < S.value_size)
        partial_slot = tl.load(item + 6)
        if partial_slot < 0:
            y = _finish(row_max, row_sum, joined, sinks, head, present, LARGE_CODE).to(out.dtype.element_ty)
            tl.store(out + query.to(tl.int64)[:, None] * S.value_size + value_dim, y, written)
        else:
            partial = (partial_slot + token) * (S.heads * GQA) + head
            tl.store(partials + partial[:, None] * S.value_size + value_dim, joined, written)
            tl.store(stats + 2 * partial, row_max, present)
            tl.store(stats + 2 * partial + 1, row_sum, present)
    if tl.program_id(1) == 0:  # even with no items, this kernel must not end before its predecessors
        await_inputs(PDL)


@triton.jit
def _merge(
    merges: tl.tensor, heap: tl.tensor, sinks: tl.tensor, partials: tl.tensor, stats: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, AT_ONCE: tl.constexpr,
    LARGE_CODE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Fold the split-KV partials of each query in ascending order, and write the result."""
    launch_dependents(PDL)
    head, dim = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    present = (head < HEADS)[:, None] & (dim < SIZE)
    for index in range(tl.program_id(0), tl.load(merges + 1), tl.num_programs(0)):
        merge = heap + tl.load(merges) + 4 * index
        row, first, stride, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
        await_inputs(PDL)
        row_max, row_sum, acc = _empty(AT_ONCE, DIMS, 1)
        for part in tl.range(count, num_stages=4):
            partial = (first + part * stride) * HEADS + head
            new_max = tl.load(stats + 2 * partial, head < HEADS, 0.0)
            new_sum = tl.load(stats + 2 * partial + 1, head < HEADS, 1.0)
            new_acc = tl.load(partials + partial[:, None] * SIZE + dim, present, 0.0)
            row_max, row_sum, acc = _fold(row_max, row_sum, acc, new_max, new_sum, (new_acc,))
        y = _finish(row_max, row_sum, acc[0], sinks, head, head < HEADS, LARGE_CODE).to(out.dtype.element_ty)
        tl.store(out + (row.to(tl.int64) * HEADS + head)[:, None] * SIZE + dim, y, present)
    if tl.program_id(0) == 0:
        await_inputs(PDL)


class _AttentionTile(NamedTuple):
    queries: int
    warps: int
    stages: int
    value_dims: int  # per program
    # The order of the sums depends on these two, so all of a layer's tiles share them.
    key_dims: int  # multiplied at a time
    keys: int


def _dims(size: int) -> int:
    return max(32, int(triton.next_power_of_2(size)))


def _tile(device: Device, slabs: Slabs, dtype: torch.dtype, queries: int, is_few: bool) -> _AttentionTile:
    """Choose the tile for items of up to this many queries. Large tiles spill registers except on Hopper."""
    head, values = _dims(slabs.key_row), _dims(slabs.value_row)
    if dtype == torch.float32:
        return _AttentionTile(_NARROW, 4, 1, min(values, 128), key_dims=32, keys=32)
    max_dims = 256 if device.is_hopper else 128
    key_dims = head if head <= max_dims else 64
    keys = 64 if device.is_hopper or (key_dims == head and not slabs.scaled) else 32
    stages = 3 if head < max_dims and not slabs.scaled else 2
    if queries > _NARROW:
        height = 2 * _WIDE if device.is_hopper and queries > _WIDE else _WIDE
        # An accumulator in tensor memory is copied to registers for rescaling. With four warps that spills.
        warps = 8 if device.has_tensor_memory else height // 16
        return _AttentionTile(height, warps, stages, min(values, 128), key_dims, keys)
    values = min(values, max_dims if key_dims >= values else 128)
    return _AttentionTile(
        _NARROW, 4 if is_few or values > 128 else 2, stages if is_few else 2, values, key_dims, keys
    )


def tiling(device: Device, nodes: Sequence[Attention], dtype: torch.dtype) -> Tiling:
    """Choose one tiling for all of a model's layers. float32 has no tensor cores to fill a wide tile."""
    gqa, width = max((n.gqa for n in nodes), default=1), max((n.width for n in nodes), default=1)
    slots, narrow = min(_MAX_SLOTS, _PARTIAL_BYTES // (4 * width)), max(1, _NARROW // gqa)
    # With heads above 128 only one program fits on an SM, so it gets twice the warps.
    doubled = device.is_hopper and any(node.kv.head_size > 128 for node in nodes)
    return Tiling(narrow, 0 if dtype == torch.float32 else max(1, _WIDE * (1 + doubled) // gqa), slots)


def attend(
    device: Device, layer: KVLayer, batch: DeviceBatch, tiling: Tiling, queries: Tensor, window: int | None,
    sinks: Tensor | None, dtype: torch.dtype, sees_whole_images: bool = False,
) -> Tensor:  # fmt: skip
    slabs, rows = layer.slabs, len(queries)
    heads, large_code = queries.shape[1] // slabs.key_size, _LARGE_CODE.get(slabs.dtype, 1.0)
    gqa, out = heads // slabs.heads, queries.new_empty((rows, heads * slabs.value_size), dtype=dtype)
    partials = queries.new_empty((tiling.slots, heads, slabs.value_size), dtype=torch.float32)
    stats = partials.new_empty((tiling.slots, heads, 2))
    # Programs loop over the items, so any grid size is correct. The interpreter runs them one by one.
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
            stats, out, layer.column, window or 2**30, batch.image_rows_left if sees_whole_images else None,
            S=slabs, GQA=gqa, ROWS=tile.queries, KEYS=tile.keys, DIMS=tile.key_dims,
            VALUE_DIMS=tile.value_dims, LARGE_CODE=large_code, STAGES=tile.stages, warps=tile.warps,
            stages=tile.stages,
        )  # fmt: skip
    device.launch(
        _merge, (min(rows, fewest), triton.cdiv(heads, _MERGED)), batch.merges, batch.heap, sinks, partials,
        stats, out, HEADS=heads, SIZE=slabs.value_size, DIMS=_dims(slabs.value_row), AT_ONCE=_MERGED,
        LARGE_CODE=large_code,
    )  # fmt: skip
    return out
