"""A mixture of experts, in launches whose shapes do not depend on the routing, so that a graph can hold them.

Ties go to the lowest expert, and a row's outputs are added in ascending order of expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.triton.device import Device
from baton_kernels.triton.products import Routing, product

_BLOCK = 1024


@triton.jit
def _choose(
    logits: tl.tensor, selection_bias: tl.tensor, choices: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < EXPERTS
    scores = 1 / (1 + tl.exp(tl.minimum(-tl.load(logits + row * EXPERTS + expert, real, 0.0), 88.0)))
    biased = scores + tl.load(selection_bias + expert, real, 0.0)
    biased = tl.where(
        real, tl.where(biased == biased, biased, float("inf")), float("-inf")
    )  # NaN has no order
    chosen = expert < 0
    for _ in range(CHOSEN):
        best = tl.min(tl.where(real & ~chosen & (biased == tl.max(biased)), expert, BLOCK))
        chosen |= expert == best
        biased = tl.where(chosen, float("-inf"), biased)
    slot = row * CHOSEN + tl.cumsum(chosen.to(tl.int32)) - 1
    tl.store(choices + slot, expert, chosen)
    tl.store(shares + slot, scores / tl.sum(tl.where(chosen, scores, 0.0)), chosen)


@triton.jit(do_not_specialize=["rows"])
def _gather(
    choices: tl.tensor, slots: tl.tensor, counts: tl.tensor, rows: tl.tensor, CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, count, start = tl.program_id(0), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while start < rows * CHOSEN:
        slot = start + tl.arange(0, BLOCK)
        mine = (tl.load(choices + slot, slot < rows * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(slots + expert * rows + count + tl.cumsum(mine) - 1, slot, mine > 0)
        count += tl.sum(mine)
        start += BLOCK
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    x: tl.tensor, outputs: tl.tensor, shares: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    for choice in range(CHOSEN):
        slot = row * CHOSEN + choice
        total += tl.load(outputs + slot * WIDTH + at, at < WIDTH, 0.0) * tl.load(shares + slot)
    tl.store(out + row * WIDTH + at, total, at < WIDTH)


def mix(
    device: Device,
    x: Tensor,
    normed: Tensor,
    logits: Tensor,
    selection_bias: Tensor,
    stacks: list[Tensor],
    chosen: int,
) -> Tensor:
    """`stacks` are gate, up and down, each [expert, outputs, inputs]."""
    (rows, width), experts, (gate, up, down) = x.shape, len(selection_bias), stacks
    choices, shares = x.new_empty(rows * chosen, dtype=torch.int32), logits.new_empty(rows * chosen)
    slots, counts = choices.new_empty((experts, rows)), choices.new_empty(experts)
    device.launch(
        _choose, (rows,), logits, selection_bias, choices, shares,
        EXPERTS=experts, CHOSEN=chosen, BLOCK=triton.next_power_of_2(experts),
    )  # fmt: skip
    device.launch(_gather, (experts,), choices, slots, counts, rows, CHOSEN=chosen, BLOCK=_BLOCK)
    hidden = product(device, normed, gate, up=up, routing=Routing(slots, counts, chosen))
    outputs = product(device, hidden, down, routing=Routing(slots, counts, 1))
    out = logits.new_empty((rows, width))
    device.launch(
        _combine, (rows, triton.cdiv(width, _BLOCK)), x, outputs, shares, out,
        WIDTH=width, CHOSEN=chosen, BLOCK=_BLOCK
    )  # fmt: skip
    return out
