"""A mixture of experts (MoE). No launch's shape depends on the routing, so a CUDA graph can hold them all.

Ties go to the lowest expert, and a row's outputs are added in ascending order of expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.matmul import Routing, matmul

_BLOCK = 1024


@triton.jit
def _route(
    logits: tl.tensor, selection_bias: tl.tensor, routes: tl.tensor, EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    biased = tl.load(logits + row * EXPERTS + expert, real, float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(tl.minimum(-biased, 88.0)))
        biased = scores
    else:
        scores = tl.exp(biased - tl.max(biased))
        scores /= tl.sum(scores)
    if selection_bias is not None:
        biased += tl.load(selection_bias + expert, real, 0.0)
    # NaN has no order.
    biased = tl.where(real, tl.where(biased == biased, biased, float("inf")), float("-inf"))
    chosen = expert < 0
    for _ in range(CHOSEN):
        best = tl.min(tl.where(real & ~chosen & (biased == tl.max(biased)), expert, BLOCK))
        chosen |= expert == best
        biased = tl.where(chosen, float("-inf"), biased)
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0))
    place = routes + 2 * row * CHOSEN + tl.cumsum(chosen.to(tl.int32)) - 1
    tl.store(place, expert.to(tl.float32), chosen)
    tl.store(place + CHOSEN, scores, chosen)


@triton.jit(do_not_specialize=["rows"])
def _gather(
    routes: tl.tensor, slots: tl.tensor, counts: tl.tensor, rows: tl.tensor, CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, count, start = tl.program_id(0), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while start < rows * CHOSEN:
        slot = start + tl.arange(0, BLOCK)
        choice = tl.load(routes + slot // CHOSEN * CHOSEN + slot, slot < rows * CHOSEN, -1.0)
        mine = (choice.to(tl.int32) == expert).to(tl.int32)
        tl.store(slots + expert * rows + count + tl.cumsum(mine) - 1, slot, mine > 0)
        count += tl.sum(mine)
        start += BLOCK
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    onto: tl.tensor, outputs: tl.tensor, routes: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if onto is not None:
        total = tl.load(onto + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    for choice in range(CHOSEN):
        slot, share = row * CHOSEN + choice, tl.load(routes + (2 * row + 1) * CHOSEN + choice)
        total += tl.load(outputs + slot * WIDTH + at, at < WIDTH, 0.0) * share
    tl.store(out + row * WIDTH + at, total, at < WIDTH)


def route(
    device: Device, logits: Tensor, chosen: int, selection_bias: Tensor | None, sigmoid: bool, normalize: bool
) -> Tensor:
    (rows, experts), routes = logits.shape, logits.new_empty((len(logits), 2 * chosen))
    device.launch(
        _route, (rows,), logits, selection_bias, routes,
        EXPERTS=experts, CHOSEN=chosen, SIGMOID=sigmoid, NORMALIZE=normalize,
        BLOCK=triton.next_power_of_2(experts),
    )  # fmt: skip
    return routes


def mix(device: Device, x: Tensor, routes: Tensor, stacks: list[Tensor], onto: Tensor | None) -> Tensor:
    """`stacks` are gate, up and down, each [expert, outputs, inputs]."""
    (rows, width), chosen, (gate, up, down) = x.shape, routes.shape[1] // 2, stacks
    slots, counts = (
        x.new_empty((len(gate), rows), dtype=torch.int32),
        x.new_empty(len(gate), dtype=torch.int32),
    )
    device.launch(_gather, (len(gate),), routes, slots, counts, rows, CHOSEN=chosen, BLOCK=_BLOCK)
    hidden = matmul(device, x, gate, up=up, routing=Routing(slots, counts, chosen))
    outputs = matmul(device, hidden, down, routing=Routing(slots, counts, 1))
    out = routes.new_empty((rows, width))
    device.launch(
        _combine, (rows, triton.cdiv(width, _BLOCK)), onto, outputs, routes, out,
        WIDTH=width, CHOSEN=chosen, BLOCK=_BLOCK
    )  # fmt: skip
    return out
