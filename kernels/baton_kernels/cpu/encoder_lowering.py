"""Lowers an encoder. Its attention is that of language models, over a cache for one layer of one step."""

from collections.abc import Iterator

import numpy as np

from baton_kernels import ops
from baton_kernels.backend import BackendError
from baton_kernels.cache import LARGEST_HEAD, SLAB, LayerShape
from baton_kernels.cpu import _native, memory
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.cpu.lowering import Lowering, Packer, native_cache
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.weights import Dtype, Floats, Weight

_POSITIONS = 1 << 24  # RoPE takes a position as a float32, which is exact below this


def _layer_shape(node: ops.SelfAttention, dtype: Dtype) -> LayerShape:
    if node.head_size > LARGEST_HEAD:
        raise BackendError(f"The model's heads are {node.head_size} wide; Baton runs up to {LARGEST_HEAD}.")
    return LayerShape(dtype, SLAB, node.k.width // node.head_size, node.head_size, node.head_size)


def _id_limits(graph: Graph) -> list[int]:
    limits = [_POSITIONS] * graph.id_columns
    for node in graph.nodes:
        if isinstance(node, ops.Embed):
            limits[node.column] = min(limits[node.column], len(node.table))
    return limits


class EncoderLowering(Lowering):
    def __init__(self, graph: Graph, blueprint: EncoderBlueprint, isa: str, pack: Packer) -> None:
        rows, sequences, output = blueprint.max_rows, blueprint.max_sequences, graph.outputs["embeddings"]
        attentions = (node for node in graph.nodes if isinstance(node, ops.SelfAttention))
        self._layers = {node: _layer_shape(node, blueprint.dtype) for node in attentions}
        blocks, outputs = rows // SLAB + sequences, graph.output_rows(rows, sequences)
        self._pool = memory.block_pool(blocks, max((layer.end for layer in self._layers.values()), default=0))
        super().__init__(graph, blueprint, outputs, isa, pack)
        self._embeddings = self._values[output]
        own = _native.EncoderBounds(_id_limits(graph), sequences, graph.pool_size or 0)
        bounds = _native.Bounds(rows, outputs, 1, 1, blocks, SLAB, [], 0, 0, own, 0)
        self.program = self._program(output, bounds)

    def encode(self, inputs: EncoderInputs) -> Floats:
        """Run one step. One that does not fit the graph or the blueprint raises a ValueError."""
        lengths = np.ascontiguousarray(inputs.lengths, np.int64)
        rows = int(lengths.sum())
        if self.hidden_input is not None and rows <= len(self.hidden_input):  # the program refuses more
            expected = rows, self.hidden_input.shape[1]
            if inputs.hidden_states is None or inputs.hidden_states.shape != expected:
                raise ValueError(f"the step needs hidden states of shape {expected}")
            self.hidden_input[:rows] = inputs.hidden_states
        self.program.encode(lengths, np.array(inputs.ids[: self._graph.id_columns], np.int64).ravel())
        return self._embeddings[: self._graph.output_rows(rows, len(lengths))].copy()

    def _lower(self, node: Node) -> Iterator[object]:
        out = self._rows(node)
        match node:
            case ops.SelfAttention(x, k, v, head_size, scale, causal, window, distance_bias):
                cache = native_cache(self._pool, self._layers[node], self._type)
                yield _native.CacheWrite(self._heads(k, None, None, head_size), self._rows(v), cache)
                softmax, bias = (1 / scale, window or 0, self._vector(None)), self._bias_table(distance_bias)
                yield _native.Attention(
                    self._rows(x), cache, *softmax, out, self._dot_product, causal, bias, False
                )
            case ops.Pool(x, kind):
                yield _native.Pool(_native.PoolKind[kind], self._rows(x), out)
            case _:
                yield from super()._lower(node)

    def _bias_table(self, weight: Weight | None) -> _native.Rows:
        if weight is None:
            return _native.Rows()
        self._constants.append(np.ascontiguousarray(np.pad(weight.read(), ((0, 0), (PANEL, PANEL)), "edge")))
        return _native.Rows(self._constants[-1])
