"""Causal attention over the paged cache: one kernel for prefill and decode.

Keys are cut into segments at absolute positions, and a segment into tiles of a fixed size. A segment gives
each query a partial result, and partials are folded in ascending order: by the program that made them when it
has them all, and otherwise by `_merge`. Both use `_fold`, for which an empty partial is the identity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB
from baton_kernels.triton.batch import SEGMENT, TILE_FIELDS, Batch
from baton_kernels.triton.cache import Layer, locate
from baton_kernels.triton.codes import decode
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot
from baton_kernels.triton.support import QUERY_ROWS

LOG2E = 1.4426950408889634  # queries come scaled by it, since the softmax takes powers of two
_SLAB, _SEGMENT, _FIELDS = tl.constexpr(SLAB), tl.constexpr(SEGMENT), tl.constexpr(TILE_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty partial folds without NaN
_KEY_TILE_BYTES = 16384
_MERGED = 16  # queries in a program


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor, added_peak: tl.tensor, added_total: tl.tensor,
    added_values: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    higher = tl.maximum(peak, added_peak)
    keep = tl.where(peak == higher, 1.0, tl.exp2(peak - higher))
    take = tl.where(added_peak == higher, 1.0, tl.exp2(added_peak - higher))
    return higher, total * keep + added_total * take, values * keep[:, None] + added_values * take[:, None]


@triton.jit(do_not_specialize=["layer", "window", "reach"])
def _attend(
    queries: tl.tensor, tiles: tl.tensor, tables: tl.tensor, data: tl.tensor, scales: tl.tensor,
    partials: tl.tensor, softmaxes: tl.tensor, layer: tl.tensor, window: tl.tensor, reach: tl.tensor,
    GQA: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, KV: tl.constexpr, HEADS: tl.constexpr,
    HEAD: tl.constexpr, PADDED: tl.constexpr, DIMS: tl.constexpr, ELEMENT: tl.constexpr,
    BLOCK_BYTES: tl.constexpr, SLABS: tl.constexpr, SLAB_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """The queries of a tile that share a KV head, against the part's `reach` keys."""
    tile, head, part = tiles + tl.program_id(0) * _FIELDS, tl.program_id(1), tl.program_id(2)
    count, first_position, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    token, dim = tl.arange(0, ROWS) // GQA, tl.arange(0, DIMS)[None, :]
    query = ((tl.load(tile) + token).to(tl.int64) * HEADS + head) * GQA + tl.arange(0, ROWS) % GQA
    q = tl.load(queries + query[:, None] * HEAD + dim, (token < count)[:, None] & (dim < HEAD), 0.0)
    begin = tl.maximum(part * reach, tl.maximum(first_position - window + 1, 0) // KEYS * KEYS)
    end = tl.minimum((part + 1) * reach, first_position + count)

    peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    values = tl.zeros((ROWS, DIMS), tl.float32)
    for segment in range(begin // _SEGMENT * _SEGMENT, end, _SEGMENT):
        own_peak, own_total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        own_values = tl.zeros((ROWS, DIMS), tl.float32)
        for start in range(tl.maximum(segment, begin), tl.minimum(segment + _SEGMENT, end), KEYS):
            key = start + tl.arange(0, KEYS)
            block = tl.load(table + key // (_SLAB * SLABS), key < end, 0)
            slab, slot = locate(block, key, layer * HEADS + head, BLOCK_BYTES, SLABS, SLAB_BYTES)
            # Slots past the end are never read: what an earlier owner left there may be NaN.
            place, written = (
                data + (slab // ELEMENT + slot * PADDED)[:, None] + dim,
                (key < end)[:, None] & (dim < PADDED),
            )
            k = decode(tl.load(place, written, 0), KV, q.dtype)
            scores = dot(q, tl.trans(k), tl.zeros((ROWS, KEYS), tl.float32))
            if scales is not None:
                own_scales = scales + (slab + 2 * _SLAB * PADDED) // 4 + slot
                scores *= tl.load(own_scales, key < end, 0.0)[None, :]
            age = (first_position + token)[:, None] - key[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            higher = tl.maximum(own_peak, tl.max(scores, 1))
            keep = tl.where(own_peak == higher, 1.0, tl.exp2(own_peak - higher))
            weights = tl.exp2(scores - higher[:, None])
            own_peak, own_total = higher, own_total * keep + tl.sum(weights, 1)
            if scales is not None:
                weights *= tl.load(own_scales + _SLAB, key < end, 0.0)[None, :]
            v = decode(tl.load(place + _SLAB * PADDED, written, 0), KV, q.dtype)
            own_values = dot(weights.to(q.dtype), v, own_values * keep[:, None])
        peak, total, values = _fold(peak, total, values, own_peak, own_total, own_values)

    partial = query * tl.num_programs(2) + part
    tl.store(partials + partial[:, None] * HEAD + dim, values, (token < count)[:, None] & (dim < HEAD))
    tl.store(softmaxes + 2 * partial, peak, token < count)
    tl.store(softmaxes + 2 * partial + 1, total, token < count)


@triton.jit(do_not_specialize=["count", "parts"])
def _merge(
    partials: tl.tensor, softmaxes: tl.tensor, out: tl.tensor, count: tl.tensor, parts: tl.tensor,
    HEAD: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    query, dim = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, DIMS)[None, :]
    present = (query < count)[:, None] & (dim < HEAD)
    peak, total = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    values = tl.zeros((ROWS, DIMS), tl.float32)
    for part in range(parts):
        partial = query * parts + part
        added_peak = tl.load(softmaxes + 2 * partial, query < count, 0.0)
        added_total = tl.load(softmaxes + 2 * partial + 1, query < count, 1.0)
        added_values = tl.load(partials + partial[:, None] * HEAD + dim, present, 0.0)
        peak, total, values = _fold(peak, total, values, added_peak, added_total, added_values)
    tl.store(out + query[:, None] * HEAD + dim, (values / total[:, None]).to(out.dtype.element_ty), present)


def attend(device: Device, layer: Layer, batch: Batch, queries: Tensor, window: int | None) -> Tensor:
    shape, dims = layer.shape, triton.next_power_of_2(layer.shape.padded_head)
    count = queries.numel() // shape.head_size
    partials = queries.new_empty((count, batch.parts, shape.head_size), dtype=torch.float32)
    softmaxes, out = partials.new_empty((count, batch.parts, 2)), torch.empty_like(queries)
    row_bytes = dims * queries.element_size()
    device.launch(
        _attend, (len(batch.tiles) // TILE_FIELDS, shape.heads, batch.parts),
        queries, batch.tiles, batch.tables, layer.data, layer.scales, partials, softmaxes,
        layer.index_in_group, window or 2**30, SEGMENT if batch.parts > 1 else 2**30,
        GQA=count // len(queries) // shape.heads, ROWS=QUERY_ROWS,
        KEYS=min(64, _KEY_TILE_BYTES // row_bytes), stages=2 if row_bytes <= 256 else 1, **layer.constants,
    )  # fmt: skip
    device.launch(
        _merge, (triton.cdiv(count, _MERGED),), partials, softmaxes, out, count, batch.parts,
        HEAD=shape.head_size, DIMS=dims, ROWS=_MERGED,
    )  # fmt: skip
    return out
