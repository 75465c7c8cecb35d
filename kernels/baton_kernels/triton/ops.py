"""Lowers to kernel launches the nodes that language models and encoders share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from baton_kernels import ops
from baton_kernels.ops import Activation, Node, RMSNorm
from baton_kernels.triton import cache_write
from baton_kernels.triton.batch import StepSize
from baton_kernels.triton.device import Device
from baton_kernels.triton.elementwise import elementwise
from baton_kernels.triton.embedding import embed
from baton_kernels.triton.matmul import Projections, Routing, matmul
from baton_kernels.triton.model import DeviceModel
from baton_kernels.triton.norm import normalize
from baton_kernels.triton.tiles import choose_tile


def given(values: Mapping[Node, Tensor], node: Node | None) -> Tensor | None:
    """Return the value of an optional input."""
    return None if node is None else values[node]


class Launcher:
    """Launches the kernels of one step, as the callback of `Graph.evaluate`."""

    def __init__(
        self, device: Device, model: DeviceModel, size: StepSize, ids: Tensor, positions: Tensor,
        rotations: Tensor, owners: Tensor, axis_positions: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`ids` is [column, row], and the rest are as in `DeviceBatch`. An encoder's axes are its `ids`."""
        by_axis = ids if axis_positions is None else axis_positions
        self._device = device.for_step(size.rows)
        self._weights = model
        self._size = size
        self._ids = ids
        self._positions = positions
        self._owners = owners
        self._angles = {
            table: cache_write.angles(
                self._device, positions if axes is None else by_axis, axes, rotations, regimes
            )
            for table, (regimes, axes) in model.rope_tables.items()
        }

    def _normed(self, x: Tensor, norm: RMSNorm | None, dtype: torch.dtype = torch.float32) -> Tensor:
        if norm is None:
            return x
        return normalize(self._device, x, self._weights.tensor(norm.weight), norm.eps, dtype, norm.groups)

    def _matmul(
        self, x: Tensor, weights: Projections, dtype: torch.dtype, activation: Activation | None = None,
        residual: Tensor | None = None, routing: Routing | None = None,
    ) -> Tensor:  # fmt: skip
        rows = 1 if self._size.one_tile else routing.mean_rows if routing else len(x)
        tile = choose_tile(self._device, weights.stack, rows, is_routed=routing is not None)
        return matmul(
            self._device, x, weights, tile, dtype, activation=activation, residual=residual, routing=routing,
            owners=self._owners,
        )  # fmt: skip

    def compute(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        model, device, dtype = self._weights, self._device, self._weights.output_types[node]
        match node:
            case ops.Embed(table, column):
                return embed(device, self._ids[column], model.stack([table]))
            case ops.Norm(x, norm):
                return self._normed(values[x], norm, dtype)
            case ops.LayerNorm(x, weight, bias, eps):
                scales, shifts = model.tensor(weight), model.optional(bias)
                return normalize(device, values[x], scales, eps, dtype, centered=True, bias=shifts)
            case ops.Linear(x, _, norm, _, activation, residual):
                (linear,) = model.projections(node)
                normed = self._normed(values[x], norm, linear.stack.dtype)
                return self._matmul(normed, linear, dtype, activation, given(values, residual))
            case ops.HeadLinear(x, heads):
                return self._matmul(values[x], Projections(model.stack(heads)), dtype)
            case ops.Glu(x, y, activation):
                return elementwise(device, "glu", values[x], values[y], setting=activation, dtype=dtype)
            case ops.Activate(x, activation):
                return elementwise(device, "activate", values[x], setting=activation, dtype=dtype)
            case ops.Clamp(x, low, high):
                return elementwise(device, "clamp", values[x], number=low, other=high, dtype=dtype)
            case ops.Add(x, y):
                return elementwise(device, "add", values[x], values[y])
            case ops.Mul(x):
                return elementwise(device, "mul", values[x], number=model.factors[node])
            case ops.MulByPosition(x, beta, period):
                return elementwise(
                    device, "by_position", values[x], self._positions, number=beta, setting=period
                )
            case ops.Softcap(x, cap):
                return elementwise(device, "softcap", values[x], number=cap)
            case ops.Slice(x, start, stop):
                return values[x][:, start:stop]
            case ops.Concat(x, y, heads):
                halves = [torch.unflatten(values[half], 1, (heads, -1)) for half in (x, y)]
                return torch.cat(halves, 2).flatten(1)
            case ops.Rope(x, rope, head_size):
                return cache_write.rope(device, values[x], self._angles[rope], head_size, dtype)
        raise NotImplementedError(type(node))
