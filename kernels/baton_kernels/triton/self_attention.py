"""An encoder's attention, with an online softmax over packed sequences, and its pooling.

Tiles of queries and keys count from their sequence's first row, and a model has one tile size. So a
sequence's bits do not depend on where it lies in a step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import ops
from baton_kernels.triton.device import Device
from baton_kernels.triton.dot import dot
from baton_kernels.triton.elementwise import LOG2E, contiguous
from baton_kernels.triton.pdl import await_inputs

QUERIES = 64  # per work item
_LOG2E = tl.constexpr(LOG2E)
_NO_MAX = tl.constexpr(-1e30)  # finite, so that a tile whose keys are all hidden gives no NaN
_POOLED_COLUMNS = 64  # per program


@triton.jit
def _self_attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, distance_bias: tl.tensor, out: tl.tensor, items: tl.tensor,
    scale: tl.tensor, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GQA: tl.constexpr, SIZE: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, REACH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for some queries of one work item, on one head."""
    await_inputs(PDL)
    item, head = items + 3 * tl.program_id(0), tl.program_id(1)
    first_row, length = tl.load(item).to(tl.int64), tl.load(item + 1)
    first_query = tl.load(item + 2) + tl.program_id(2) * ROWS
    if first_query < length:
        query, dim = first_query + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
        present = (query < length)[:, None] & (dim < SIZE)
        queries = tl.load(q + (first_row + query)[:, None] * Q_STRIDE + head * SIZE + dim, present, 0.0)
        begin, end = 0, tl.minimum(length, first_query + ROWS) if CAUSAL else length
        if WINDOW is not None:
            begin = tl.maximum(first_query - WINDOW + 1, 0) // KEYS * KEYS
            end = tl.minimum(end, first_query + ROWS + WINDOW - 1)
        row_max, row_sum = tl.full((ROWS,), _NO_MAX, tl.float32), tl.zeros((ROWS,), tl.float32)
        acc = tl.zeros((ROWS, DIMS), tl.float32)
        for start in range(begin, end, KEYS):
            key = start + tl.arange(0, KEYS)
            rows, at = (first_row + key)[:, None], head // GQA * SIZE + dim
            held = (key < length)[:, None] & (dim < SIZE)
            keys = tl.load(k + rows * K_STRIDE + at, held, 0.0)
            scores = dot(queries, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32)) * scale
            distance = key[None, :] - query[:, None]
            if distance_bias is not None:
                column = REACH + tl.minimum(tl.maximum(distance, -REACH), REACH)
                scores += tl.load(distance_bias + head * (2 * REACH + 1) + column) * _LOG2E
            if CAUSAL or WINDOW is not None or start + KEYS > length:
                seen = (key < length)[None, :] & (distance <= (0 if CAUSAL else length))
                if WINDOW is not None:
                    seen &= tl.abs(distance) < WINDOW
                scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(row_max, tl.max(scores, 1))
            rescale, weights = tl.exp2(row_max - higher), tl.exp2(scores - higher[:, None])
            row_max, row_sum = higher, row_sum * rescale + tl.sum(weights, 1)
            values = tl.load(v + rows * V_STRIDE + at, held, 0.0)
            acc = dot(weights.to(values.dtype), values, acc * rescale[:, None])
        result = (acc * tl.div_rn(1.0, row_sum)[:, None]).to(out.dtype.element_ty)
        tl.store(out + ((first_row + query)[:, None] * HEADS + head) * SIZE + dim, result, present)


def self_attend(
    device: Device, node: ops.SelfAttention, operands: list[Tensor], distance_bias: Tensor | None,
    items: Tensor, dtype: torch.dtype, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`operands` are q, k and v. An item is a sequence's first row, its length, and its first query."""
    q, k, v = (each if each.dtype == dtype else contiguous(device, each, dtype) for each in operands)
    heads, dims = q.shape[1] // node.head_size, max(32, triton.next_power_of_2(node.head_size))
    # float32 has no tensor cores to fill a large tile, and a wide head leaves it no room.
    rows, keys = (16, 32) if dtype == torch.float32 else (QUERIES, 64 if dims <= 128 else 32)
    out = q.new_empty(q.shape, dtype=out_dtype)
    device.launch(
        _self_attend, (len(items), heads, QUERIES // rows), q, k, v, distance_bias, out, items,
        node.scale * LOG2E, Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), HEADS=heads,
        GQA=node.gqa, SIZE=node.head_size, DIMS=dims, ROWS=rows, KEYS=keys, CAUSAL=node.causal,
        WINDOW=node.window, REACH=0 if distance_bias is None else distance_bias.shape[1] // 2,
        warps=4 if dims <= 128 else 8, stages=1 if dtype == torch.float32 else 2,
    )  # fmt: skip
    return out


@triton.jit
def _pool(
    x: tl.tensor, spans: tl.tensor, out: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    first, count = tl.load(spans + 2 * tl.program_id(0)), tl.load(spans + 2 * tl.program_id(0) + 1)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = x + (first + (count - 1 if KIND == "last" else 0)).to(tl.int64) * STRIDE + column
    result = tl.load(own, column < WIDTH, 0.0)
    if KIND == "mean" or KIND == "max":
        for row in tl.range(1, count, loop_unroll_factor=8):
            values = tl.load(own + row * STRIDE, column < WIDTH, 0.0)
            if KIND == "mean":
                result += values
            else:
                result = tl.maximum(result, values, tl.PropagateNan.ALL)
    if KIND == "mean":
        result = tl.div_rn(result, count.to(tl.float32))
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, result, column < WIDTH)


def pool(device: Device, x: Tensor, node: ops.Pool, spans: Tensor) -> Tensor:
    """Pool each span, which is a first row and a count."""
    if node.kind == "concat":
        return contiguous(device, x).view(-1)[: len(spans) * node.width].view(len(spans), -1)
    out = x.new_empty((len(spans), node.width))
    device.launch(
        _pool, (len(spans), triton.cdiv(node.width, _POOLED_COLUMNS)), x, spans, out, KIND=node.kind,
        WIDTH=node.width, STRIDE=x.stride(0), COLUMNS=_POOLED_COLUMNS, warps=2,
    )  # fmt: skip
    return out
