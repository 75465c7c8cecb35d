"""MoE routing. No launch's shape depends on the routing, so a CUDA graph can capture them all.

Ties go to the lowest expert id, and a row's expert outputs are added in ascending order of id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.ops import Route
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import sigmoid
from baton_kernels.triton.matmul import Routing
from baton_kernels.triton.pdl import await_inputs

_BLOCK = 1024
_ROWS, _COLUMNS = 2, 256  # per program. A step's rows are a multiple of 16


@triton.jit
def _best(ranks: tl.tensor, among: tl.tensor) -> tl.tensor:
    """Mask each row's highest entry within `among`. A tie goes to the first."""
    place = tl.arange(0, ranks.shape[1])[None, :]
    highest = tl.max(tl.where(among, ranks, float("-inf")), 1)[:, None]
    return place == tl.min(tl.where(among & (ranks == highest), place, ranks.shape[1]), 1)[:, None]


@triton.jit
def _route(
    logits: tl.tensor, selection_bias: tl.tensor, scales: tl.tensor, routes: tl.tensor, EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    real = expert < EXPERTS
    ranks = tl.load(logits + row * EXPERTS + expert, real, float("-inf"))
    if SIGMOID:
        scores = sigmoid(ranks)
        ranks = scores
    else:
        scores = tl.exp(ranks - tl.max(ranks, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    if selection_bias is not None:
        ranks += tl.load(selection_bias + expert, real, 0.0)
    ranks = tl.where(ranks == ranks, ranks, float("inf"))  # so that a NaN still selects an expert
    allowed = real
    if TOP_GROUPS < GROUPS:
        group, merit = expert // (EXPERTS // GROUPS), tl.full((ROWS, BLOCK), 0, tl.float32)
        for index in range(GROUPS):
            first = _best(ranks, group == index)
            two = first | _best(ranks, (group == index) & ~first)
            merit = tl.where(group == index, tl.sum(tl.where(two, ranks, 0.0), 1)[:, None], merit)
        allowed, merit = expert < 0, tl.where(merit == merit, merit, float("inf"))
        for _ in range(TOP_GROUPS):
            allowed |= group == tl.sum(tl.where(_best(merit, real & ~allowed), group, 0), 1)[:, None]
    chosen = expert < 0
    for _ in range(CHOSEN):
        chosen |= _best(ranks, allowed & ~chosen)
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1)[:, None]
    if scales is not None:
        scores *= tl.load(scales + expert, real, 0.0)
    place = routes + 2 * row * CHOSEN + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(place, expert.to(tl.float32), chosen)
    tl.store(place + CHOSEN, scores, chosen)


@triton.jit(do_not_specialize=["rows"])
def _gather(
    routes: tl.tensor, owners: tl.tensor, slots: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    expert, count, start = tl.program_id(0), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while start < rows * CHOSEN:
        slot = start + tl.arange(0, BLOCK)
        real = slot < rows * CHOSEN
        if owners is not None:  # skip padding rows, which would load experts' weights for nothing
            real &= tl.load(owners + slot // CHOSEN, real, -1) >= 0
        choice = tl.load(routes + slot // CHOSEN * CHOSEN + slot, real, -1.0)
        mine = (choice.to(tl.int32) == expert).to(tl.int32)
        tl.store(slots + expert * rows + count + tl.cumsum(mine) - 1, slot, mine > 0)
        count += tl.sum(mine)
        start += BLOCK
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    onto: tl.tensor, outputs: tl.tensor, routes: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    if onto is not None:
        total = tl.load(onto + row * WIDTH + at, at < WIDTH, 0.0)
    for choice in tl.static_range(CHOSEN):  # unrolled, so that all the loads are in flight at once
        slot, share = row * CHOSEN + choice, tl.load(routes + (2 * row + 1) * CHOSEN + choice)
        total += tl.load(outputs + slot * WIDTH + at, at < WIDTH, 0.0) * share
    tl.store(out + row * WIDTH + at, total, at < WIDTH)


def route(
    device: Device, node: Route, logits: Tensor, selection_bias: Tensor | None, scales: Tensor | None
) -> Tensor:
    """Choose each row's top-k experts. A row of the result has their ids and then their weights."""
    (rows, experts), routes = logits.shape, logits.new_empty((len(logits), node.width))
    device.launch(
        _route, (rows // _ROWS,), logits, selection_bias, scales, routes, EXPERTS=experts, CHOSEN=node.top_k,
        SIGMOID=node.scoring == "sigmoid", NORMALIZE=node.normalize, GROUPS=node.groups,
        TOP_GROUPS=node.top_groups, ROWS=_ROWS, BLOCK=triton.next_power_of_2(experts),
    )  # fmt: skip
    return routes


def gather(device: Device, routes: Tensor, owners: Tensor | None, experts: int) -> Routing:
    rows, chosen = len(routes), routes.shape[1] // 2
    slots, counts = (routes.new_empty(shape, dtype=torch.int32) for shape in ((experts, rows), (experts,)))
    device.launch(_gather, (experts,), routes, owners, slots, counts, rows, CHOSEN=chosen, BLOCK=_BLOCK)
    return Routing(slots, counts, chosen, chosen)


def combine(device: Device, outputs: Tensor, routes: Tensor, onto: Tensor | None) -> Tensor:
    """Add each row's weighted expert outputs to `onto`. `outputs` has one row per slot of the routing."""
    rows, width = len(routes), outputs.shape[1]
    out = routes.new_empty((rows, width))
    device.launch(
        _combine, (rows // _ROWS, triton.cdiv(width, _COLUMNS)), onto, outputs, routes, out, WIDTH=width,
        CHOSEN=routes.shape[1] // 2, ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out
