"""The rows of a weight that adapters bring for themselves: embeddings, the LM head's, or a norm's scale."""

from collections.abc import Mapping

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import ops
from baton_kernels.adapter_parts import replacement_for, room_of
from baton_kernels.backend import AdapterPart
from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.pdl import await_inputs

_BLOCK = 2048


@triton.jit(do_not_specialize=["count"])
def _replace(
    x: tl.tensor, own: tl.tensor, places: tl.tensor, slots: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr, IDS: tl.constexpr, CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Replace whole rows by their `tokens`, from a table. With no tokens, replace columns from own logits."""
    await_inputs(PDL)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, present = at // WIDTH, at % WIDTH, at < count
    slot = tl.load(slots + row, present, 0).to(tl.int64)
    if tokens is None:
        place = tl.load(places + slot * IDS + column, present, -1)
        source = row * CAPACITY + place
    else:
        place = tl.load(places + slot * IDS + tl.load(tokens + row, present, 0), present, -1)
        source = (slot * CAPACITY + place) * WIDTH + column
    replaced = tl.load(own + source, place >= 0, 0.0).to(tl.float32)
    kept = tl.load(x + row * STRIDE + column, present, 0.0)
    tl.store(out + at, tl.where(place >= 0, replaced, kept), present)


class ReplacedRows:
    """One `Replaced` op's rows for every slot. Slot 0 replaces none."""

    def __init__(self, device: Device, node: ops.Replaced, dtype: torch.dtype, slots: int) -> None:
        self._node = node
        (capacity, width), is_scale = room_of(node), isinstance(node, ops.ReplacedScale)
        dtype = torch.float32 if is_scale else dtype
        table = torch.zeros((1 + slots, capacity, width), dtype=dtype, device=device.place)
        self.stack = Stack(table, capacity, width, dtype)
        ids = node.vocabulary if isinstance(node, ops.ReplacedEmbeddings) else 1 if is_scale else node.width
        # Each id's place among its slot's rows, or -1. Likewise each slot itself, if it has any rows.
        self._places = torch.full((1 + slots, ids), -1, dtype=torch.int32, device=device.place)
        self.used_slots = torch.full((1 + slots,), -1, dtype=torch.int32, device=device.place)

    def load(self, slot: int, adapter: Mapping[int, AdapterPart]) -> None:
        places = np.full(self._places.shape[1], -1, np.int32)
        if own := replacement_for(adapter, self._node):
            places[own.ids] = np.arange(len(own.ids))
            self.stack.data[slot, : len(own.ids)] = torch.tensor(own.rows)
        self._places[slot] = torch.from_numpy(places)
        self.used_slots[slot] = slot if own else -1

    def scale(self, x: Tensor, slots: Tensor, weight: Tensor) -> Tensor:
        """Multiply each row by its adapter's vector, or else by `weight`."""
        own = torch.where(self.used_slots[slots, None, None] < 0, weight, self.stack.data[slots])
        return (torch.unflatten(x, 1, (-1, own.shape[2])) * own).flatten(1)

    def embeddings(self, device: Device, x: Tensor, slots: Tensor, tokens: Tensor) -> Tensor:
        return self._replaced(device, x, self.stack.data, slots, tokens)

    def logits(self, device: Device, onto: Tensor, slots: Tensor, own_logits: Tensor) -> Tensor:
        """`own_logits` has the product of each row with its adapter's rows."""
        return self._replaced(device, onto, own_logits, slots, None)

    def _replaced(
        self, device: Device, x: Tensor, own: Tensor, slots: Tensor, tokens: Tensor | None
    ) -> Tensor:
        out = x.new_empty(x.shape, dtype=torch.float32)
        device.launch(
            _replace, (triton.cdiv(out.numel(), _BLOCK),), x, own, self._places, slots, tokens, out,
            out.numel(), WIDTH=x.shape[1], STRIDE=x.stride(0), IDS=self._places.shape[1],
            CAPACITY=self.stack.rows, BLOCK=_BLOCK,
        )  # fmt: skip
        return out
