"""The reference's KV cache. Inside a slab, keys and values are [token][dimension]."""

from types import MappingProxyType

import torch
from torch import Tensor

from baton_kernels.cache import SLAB, CacheShape, LayerShape, RecurrentStateSpec
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.step import Chunk

DTYPES = MappingProxyType(
    {
        "float32": torch.float32,
        "bfloat16": torch.bfloat16,
        "float16": torch.float16,
        "int8": torch.int8,
        "fp8_e4m3": torch.float8_e4m3fn,
        "fp8_e5m2": torch.float8_e5m2,
    }
)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize each vector along the last axis with its own absmax scale. Return the codes and scales."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scale = (x.abs().amax(-1) / largest).clamp(min=1e-30)
    scaled = (x / scale[..., None]).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


def hadamard(x: Tensor) -> Tensor:
    """Hadamard-transform the last axis, in runs of the largest power of two that divides it.

    Queries and keys get it when the cache is 8-bit. It changes no score, and smooths a key's outliers.
    """
    run = x.shape[-1] & -x.shape[-1]
    x = x * (1 / torch.tensor(float(run)).sqrt())
    for level in range(run.bit_length() - 1):
        low, high = torch.unflatten(x, -1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


class KVLayerView:
    """One attention layer's part of the pool."""

    def __init__(self, shape: LayerShape, columns: int, pool: Tensor) -> None:
        self.shape = shape
        self._columns = columns
        slabs = torch.unflatten(pool[:, shape.offset : shape.end], 1, (shape.heads, -1, shape.slab_bytes))
        keys, values, scales = slabs.tensor_split([shape.key_bytes, shape.data_bytes], -1)
        # Each is [block, head, slab, token, ...]; data stays bytes, to index fp8.
        self._data = [torch.unflatten(part, -1, (SLAB, -1)) for part in (keys, values)]
        self._scales = scales.view(torch.float32).chunk(2, -1) if shape.scaled else ()

    def _index(self, chunk: Chunk, positions: Tensor) -> tuple[Tensor | slice, ...]:
        first, ids = chunk.windows[self.shape.table - 1] if self.shape.table else (0, chunk.blocks)
        entry, within = positions // self.shape.block_size - first, positions % self.shape.block_size
        blocks = torch.tensor(ids)[entry * self._columns + self.shape.column]
        return blocks, slice(None), within // SLAB, within % SLAB

    def write(self, chunk: Chunk, positions: Tensor, k: Tensor, v: Tensor) -> None:
        """Store keys and values, each of shape [token, head, size], at `positions`."""
        index, dtype = self._index(chunk, positions), DTYPES[self.shape.dtype]
        for part, x in enumerate((k, v)):
            x = torch.nn.functional.pad(x, (0, -x.shape[-1] % SLAB))
            if self.shape.scaled:
                x, self._scales[part][index] = quantize(x, dtype)
            self._data[part][index] = x.to(dtype).contiguous().view(torch.uint8)

    def read(self, chunk: Chunk, positions: Tensor) -> list[Tensor]:
        index, found = self._index(chunk, positions), []
        for part, size in enumerate((self.shape.head_size, self.shape.value_size)):
            x = self._data[part][index].contiguous().view(DTYPES[self.shape.dtype]).float()[..., :size]
            found.append(x * self._scales[part][index][..., None] if self.shape.scaled else x)
        return found


class StateLayerView:
    """One recurrent layer's part of the pool. The state is flattened across the layer's pieces."""

    def __init__(self, shape: CacheShape, index: int, layer: int, pool: Tensor) -> None:
        group = shape.groups[index]
        assert isinstance(group, RecurrentStateSpec)
        floats = pool[:, : 4 * group.floats * group.per_block].view(torch.float32)
        self._pieces = torch.unflatten(floats, 1, (group.per_block, group.floats))
        places = shape.first_piece(index, layer) + torch.arange(group.pieces)
        self._columns, self._places = places // group.per_block, places % group.per_block

    def load(self, chunk: Chunk, *shape: int) -> Tensor:
        state = torch.zeros(shape)
        if not chunk.position:
            return state
        pieces = self._pieces[torch.tensor(chunk.state)[self._columns], self._places]
        return pieces.flatten()[: state.numel()].view(shape)

    def save(self, chunk: Chunk, done: int, state: Tensor) -> None:
        """Store `state` wherever the chunk asks for the state after `done` tokens."""
        for ids in (ids for at, ids in chunk.saves if at == done):
            pieces = torch.zeros(len(self._places), self._pieces.shape[2])
            pieces.view(-1)[: state.numel()] = state.flatten()
            self._pieces[torch.tensor(ids)[self._columns], self._places] = pieces


def layers_in(
    pool: Tensor, graph: Graph, shape: CacheShape
) -> tuple[dict[Node, KVLayerView], dict[Node, StateLayerView]]:
    """Map the attention layers' cache writes, and the recurrent ops, to their parts of the pool."""
    layers, states = {}, {}
    for node, place in graph.cache_layers.items():
        if layer := shape.layers.get(place):
            layers[node] = KVLayerView(layer, shape.tables[layer.table].columns, pool)
        else:
            states[node] = StateLayerView(shape, *place, pool)
    return layers, states
