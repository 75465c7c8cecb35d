"""Lowers a language model: the ops that use the KV cache, recurrent state, adapters or a step's outputs."""

from collections.abc import Iterator

from baton_kernels import ops
from baton_kernels.adapter_parts import lora_sites, room_of
from baton_kernels.backend import Blueprint
from baton_kernels.cache import Bytes, RecurrentStateSpec
from baton_kernels.cpu import _native
from baton_kernels.cpu.adapters import rows_offset
from baton_kernels.cpu.lowering import Lowering, Packer, native_cache
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.weights import Floats, Weight


def _bounds(graph: Graph, blueprint: Blueprint) -> _native.Bounds:
    vocabulary = min(len(node.table) for node in graph.nodes if isinstance(node, ops.Embed))
    regimes = min((len(table.rotations) for table in graph.rope_tables), default=1)
    step, shape = (blueprint.max_rows, blueprint.max_outputs, vocabulary, regimes), blueprint.cache
    windows = [table.columns for table in shape.tables[1:] if not table.is_state]
    blocks = blueprint.blocks, shape.block_size, windows, shape.state_blocks
    no_encoder = _native.EncoderBounds([], 0, 0)
    return _native.Bounds(*step, *blocks, blueprint.adapter_slots, no_encoder, graph.image_width)


class DecoderLowering(Lowering):
    def __init__(self, graph: Graph, blueprint: Blueprint, pool: Bytes, isa: str, pack: Packer) -> None:
        self._shape = blueprint.cache
        self._pool = pool
        self._max_outputs = blueprint.max_outputs
        super().__init__(graph, blueprint, blueprint.max_outputs, isa, pack)
        self.logits = self._values[graph.logits]
        hidden_output = graph.outputs.get("hidden_states")
        self.hidden_output = self._values[hidden_output] if hidden_output else None
        self.program = self._program(graph.logits, _bounds(graph, blueprint))

    def _lower(self, node: Node) -> Iterator[object]:
        out = self._rows(node)
        match node:
            case ops.Lora(x, onto):
                yield from self._start_from(onto, node)
                yield _native.AddLora(self._lora(*lora_sites(node)), self._rows(x), out)
            case ops.ReplacedEmbeddings(x):
                yield from self._start_from(x, node)
                yield self._replaced(node, _native.ReplacedKind.embeddings)
            case ops.ReplacedLogits(onto=onto):
                yield from self._start_from(onto, node)
                own_logits = self._buffers.take(self._max_outputs, room_of(node)[0])
                yield self._replaced(node, _native.ReplacedKind.logits, own_logits=own_logits)
                self._buffers.give_back(own_logits)
            case ops.ReplacedScale(weight=weight):
                yield self._replaced(node, _native.ReplacedKind.scale, weight)
            case ops.Splice(x):
                yield from self._start_from(x, node)
                yield _native.Splice(out)
            case ops.CacheWrite(k, v, head_size, norm, rope):
                keys = self._heads(k, norm, rope, head_size, hadamard=self._shape.scaled)
                yield _native.CacheWrite(keys, self._rows(v), self._cache(node))
            case ops.Attention(x, kv, scale, window, sinks, sees_whole_images, norm, rope):
                heads = self._heads(x, norm, rope, kv.head_size, hadamard=self._shape.scaled)
                with self._scratch(x.width) as scratch:
                    queries, softmax = _native.Rows(scratch), (1 / scale, window or 0, self._vector(sinks))
                    yield _native.NormRope(heads, queries)
                    mask = True, _native.Rows(), sees_whole_images
                    yield _native.Attention(queries, self._cache(kv), *softmax, out, self._dot_product, *mask)
            case ops.Conv(x, weight, bias, silu):
                vectors = self._vector(weight.transposed()), self._vector(bias)
                yield _native.Conv(self._rows(x), *vectors, silu, self._state(node), out)
            case ops.Scan(x, q, k, _, dt, dt_bias, rates, beta, skip, tiled):
                operands = self._rows(x), self._rows(q), self._rows(k), self._rows(dt), self._rows(beta)
                per_head = self._vector(rates), self._vector(dt_bias), self._vector(skip)
                yield _native.Scan(*operands, *per_head, tiled, self._state(node), out)
            case ops.Outputs(x):
                yield _native.Outputs(self._rows(x), out)
            case _:
                yield from super()._lower(node)

    def _start_from(self, source: Node, node: Node) -> Iterator[object]:
        """Copy `source` for a node that works in place, unless the node has taken over its buffer."""
        if self._values[node] is not self._values[source]:
            yield _native.Concat(self._rows(source), self._rows(None), 1, self._rows(node))

    def _replaced(
        self, node: ops.Replaced, kind: _native.ReplacedKind, weight: Weight | None = None,
        own_logits: Floats | None = None,
    ) -> _native.Replaced:  # fmt: skip
        stored = _native.AdapterParts(self.adapters.parts[node]), rows_offset(node), self._type
        scratch = _native.Rows() if own_logits is None else _native.Rows(own_logits)
        return _native.Replaced(
            kind, *stored, self._vector(weight), self._rows(node.x), scratch, self._rows(node)
        )

    def _cache(self, write: ops.CacheWrite) -> _native.Cache:
        layer = self._shape.layers[self._graph.cache_layers[write]]
        return native_cache(self._pool, layer, self._type, self._shape.tables[layer.table].columns)

    def _state(self, node: Node) -> _native.State:
        place = self._graph.cache_layers[node]
        group = self._shape.groups[place[0]]
        assert isinstance(group, RecurrentStateSpec)
        return _native.State(self._pool, group.floats, group.per_block, self._shape.first_piece(*place))
