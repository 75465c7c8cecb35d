"""Lowers a graph to the native ops of kernels/csrc/ops.h, and assigns each value a buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from baton_kernels import ops
from baton_kernels.backend import Blueprint
from baton_kernels.cache import Bytes, RecurrentStateSpec
from baton_kernels.cpu import _native, cores, grouped_panels, memory
from baton_kernels.cpu._native import Rows, Vector
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.cpu.packing import Packing
from baton_kernels.graph import Graph
from baton_kernels.groups import Grouping
from baton_kernels.ops import Activation, Node, Projection, RMSNorm, RopeTable
from baton_kernels.weights import Floats, Weight

Packer = Callable[[Sequence[Packing]], Mapping[Packing, Bytes]]
Kind = _native.ElementwiseKind

_SILU = Activation()


def _packing(first: Projection, up: Projection | None = None) -> Packing:
    return Packing((first.weight, up.weight) if up else (first.weight,))


def _packings(graph: Graph) -> Iterator[Packing]:
    for node in graph.nodes:
        match node:
            case ops.Embed():
                yield Packing((node.table,))
            case ops.Linear():
                yield _packing(node.projection, node.up)
            case ops.HeadLinear():
                yield from (Packing((weight,)) for weight in node.weights)
            case ops.Experts():
                for expert in node.experts:
                    yield from (_packing(expert.gate, expert.up), _packing(expert.down))


def _activation(activation: Activation) -> _native.Activation:
    return _native.Activation(_native.ActivationKind[activation.kind], activation.alpha, activation.limit)


def _elementwise(
    kind: Kind, x: Rows, y: Rows, out: Rows, constant: float = 0, period: int = 1, gating: Activation = _SILU
) -> _native.Elementwise:
    return _native.Elementwise(kind, x, y, constant, period, _activation(gating), out)


def _bounds(graph: Graph, blueprint: Blueprint) -> _native.Bounds:
    vocabulary = min(len(node.table) for node in graph.nodes if isinstance(node, ops.Embed))
    regimes = min((len(table.rotations) for table in graph.rope_tables), default=1)
    step = blueprint.max_rows, blueprint.max_outputs
    shape = blueprint.cache
    windows = [table.columns for table in shape.tables[1:] if not table.is_state]
    return _native.Bounds(
        *step, vocabulary, regimes, blueprint.blocks, shape.block_size, windows, shape.state_blocks
    )


class Gather(NamedTuple):
    """The arguments of `Ranks.all_gather` that a native `AllGather` op refers to by index."""

    own: Floats
    shares: tuple[int, ...]
    out: Floats
    rows: int = 1  # for each token of the step


class _Buffers:
    """Reuses each activation buffer after its value's last read, so that the working set stays small."""

    def __init__(self) -> None:
        self._spare: defaultdict[tuple[int, ...], list[Floats]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Floats:
        if spare := self._spare[rows, width]:
            return spare.pop()
        stride = (-(-width // (2 * PANEL)) | 1) * 2 * PANEL  # odd, to scatter rows over cache sets
        # Kernels read whole panels, so a slice of the last row may reach into one more.
        floats = memory.zeros((rows + 1) * stride * 4).view(np.float32)
        return floats.reshape(-1, stride)[:rows, :width]

    def give_back(self, buffer: Floats) -> None:
        self._spare[buffer.shape].append(buffer)


class Lowering:
    """Builds a native `Program`. That points into arrays which this object owns, so keep both alive."""

    def __init__(self, graph: Graph, blueprint: Blueprint, pool: Bytes, isa: str, pack: Packer) -> None:
        self._graph = graph
        self._blueprint = blueprint
        self._pool = pool
        self._dot_product = _native.has_dot_product(isa)
        self._packed = pack(list(dict.fromkeys(_packings(graph))))
        self._buffers = _Buffers()
        self._values: dict[Node | RopeTable, Floats] = {}
        self._vectors: list[Floats] = []
        self.gathers: list[Gather] = []
        native_ops: list[object] = []
        ops_for_cache = 0

        for table in graph.rope_tables:
            self._values[table] = self._buffers.take(blueprint.max_rows, 2 * table.pairs)
            rotations = [_native.Rotation(each.frequencies, each.factor) for each in table.rotations]
            native_ops.append(_native.Angles(rotations, self._rows(table)))
        # Python fills this buffer before a step, so no earlier op may have used it.
        given = next((node for node in graph.nodes if isinstance(node, ops.HiddenStates)), None)
        if given:
            self._values[given] = self._buffers.take(blueprint.max_rows, given.width)
        for count, node in enumerate(graph.nodes, 1):
            if isinstance(node, ops.Slice):
                self._values[node] = self._values[node.x][:, node.start : node.stop]
            elif not isinstance(node, ops.CacheWrite | ops.HiddenStates):
                rows = blueprint.max_outputs if node in graph.per_output else blueprint.max_rows
                self._values[node] = self._buffers.take(rows, node.width)
            native_ops += self._lower(node)
            for read in graph.last_reads[node]:
                if not isinstance(read, ops.Slice | ops.CacheWrite):
                    self._buffers.give_back(self._values[read])
            if count == len(graph.for_cache):
                ops_for_cache = len(native_ops)
        self.logits = self._values[graph.logits]
        self.hidden_input = self._values[given] if given else None
        hidden_output = graph.outputs.get("hidden_states")
        self.hidden_output = self._values[hidden_output] if hidden_output else None
        bounds, threads = _bounds(graph, blueprint), blueprint.threads or cores.default_threads()
        self.program = _native.Program(isa, native_ops, ops_for_cache, Rows(self.logits), bounds, threads)

    def _lower(self, node: Node) -> Iterator[object]:
        out = self._rows(node)
        match node:
            case ops.Embed(table):
                yield _native.Embed(self._matrix(Packing((table,))), out)
            case ops.Linear(x, projection, norm, up, activation, residual):
                yield self._linear(self._rows(x), projection, out, up, activation, norm, residual)
            case ops.Norm(x, norm):
                yield _native.NormRope(self._heads(x, norm, None, x.width, hadamard=False), out)
            case ops.Rope(x, rope, head_size):
                yield _native.NormRope(self._heads(x, None, rope, head_size, hadamard=False), out)
            case ops.CacheWrite(k, v, head_size, norm, rope):
                keys = self._heads(k, norm, rope, head_size, hadamard=self._blueprint.cache.scaled)
                yield _native.CacheWrite(keys, self._rows(v), self._cache(node))
            case ops.Attention(x, kv, scale, window, sinks, norm, rope):
                heads = self._heads(x, norm, rope, kv.head_size, hadamard=self._blueprint.cache.scaled)
                with self._scratch(x.width) as queries:
                    yield _native.NormRope(heads, Rows(queries))
                    softmax = 1 / scale, window or 0, self._vector(sinks)
                    yield _native.Attention(Rows(queries), self._cache(kv), *softmax, out, self._dot_product)
            case ops.HeadLinear(x, weights):
                heads_in, heads_out = (np.split(self._values[each], len(weights), 1) for each in (x, node))
                for weight, head, own in zip(weights, heads_in, heads_out, strict=True):
                    yield self._linear(Rows(head), Projection(weight), Rows(own))
            case ops.Concat(x, y, count):
                yield _native.Concat(self._rows(x), self._rows(y), count, out)
            case ops.Conv(x, weight, bias, silu):
                vectors = self._vector(weight.transposed()), self._vector(bias)
                yield _native.Conv(self._rows(x), *vectors, silu, self._state(node), out)
            case ops.Scan(x, q, k, _, dt, dt_bias, rates, beta, skip, tiled):
                operands = self._rows(x), self._rows(q), self._rows(k), self._rows(dt), self._rows(beta)
                per_head = self._vector(rates), self._vector(dt_bias), self._vector(skip)
                yield _native.Scan(*operands, *per_head, tiled, self._state(node), out)
            case ops.Route(x, _, scoring, normalize, selection_bias, scales, groups, top_groups):
                vectors = self._vector(selection_bias), self._vector(scales)
                sigmoid = scoring == "sigmoid"
                yield _native.Route(self._rows(x), sigmoid, normalize, *vectors, groups, top_groups, out)
            case ops.Experts():
                yield from self._experts(node)
            case ops.AllGather(x, shares):
                yield self._gather(Gather(self._values[x], shares, self._values[node]))
            case ops.Outputs(x):
                yield _native.Outputs(self._rows(x), out)
            case ops.Add(x, y):
                yield _elementwise(Kind.add, self._rows(x), self._rows(y), out)
            case ops.Glu(x, y, gating):
                yield _elementwise(Kind.glu, self._rows(x), self._rows(y), out, gating=gating)
            case ops.Mul(x, factor):
                constant = factor.read().item() if isinstance(factor, Weight) else factor
                yield _elementwise(Kind.mul, self._rows(x), Rows(), out, constant)
            case ops.MulByPosition(x, beta, period):
                yield _elementwise(Kind.mul_by_position, self._rows(x), Rows(), out, beta, period)
            case ops.Softcap(x, cap):
                yield _elementwise(Kind.softcap, self._rows(x), Rows(), out, cap)
            case _:
                assert isinstance(node, ops.Slice | ops.HiddenStates)

    def _experts(self, node: ops.Experts) -> Iterator[object]:
        x, route, out, top_k = self._rows(node.x), self._rows(node.route), self._rows(node), node.route.top_k
        first = node.experts[0]
        with self._scratch(len(first.gate.weight), top_k) as own, ExitStack() as stack:
            up = [self._linear(x, e.gate, Rows(own), e.up, node.activation) for e in node.experts]
            yield _native.Experts(route, up, False, Rows())
            hidden = own
            if node.hidden_shares:
                hidden = stack.enter_context(self._scratch(first.down.weight.shape[1], top_k))
                yield self._gather(Gather(own, node.hidden_shares, hidden, top_k))
            down = [self._linear(Rows(hidden), e.down, out, residual=node) for e in node.experts]
            yield _native.Experts(route, down, True, self._rows(node.onto))

    def _gather(self, gather: Gather) -> _native.AllGather:
        self.gathers.append(gather)
        return _native.AllGather(len(self.gathers) - 1)

    def _linear(
        self,
        x: Rows,
        projection: Projection,
        out: Rows,
        up: Projection | None = None,
        activation: Activation | None = None,
        norm: RMSNorm | None = None,
        residual: Node | None = None,
    ) -> _native.Linear:
        matrix, gating = self._matrix(_packing(projection, up)), _activation(activation or _SILU)
        biases = self._vector(projection.bias), self._vector(up.bias if up else None)
        return _native.Linear(x, self._norm(norm), matrix, *biases, gating, self._rows(residual), out)

    def _heads(
        self, x: Node, norm: RMSNorm | None, rope: RopeTable | None, head_size: int, *, hadamard: bool
    ) -> _native.Heads:
        return _native.Heads(self._rows(x), self._norm(norm), self._rows(rope), head_size, hadamard)

    def _cache(self, write: ops.CacheWrite) -> _native.Cache:
        layer = self._blueprint.cache.layers[self._graph.cache_layers[write]]
        types = _native.Type[layer.dtype], _native.Type[self._blueprint.dtype]
        part = self._pool[:, layer.offset : layer.end]
        sizes = layer.block_size, layer.heads, layer.head_size, layer.value_size
        columns = self._blueprint.cache.tables[layer.table].columns
        return _native.Cache(part, *types, *sizes, layer.table, columns, layer.column)

    def _state(self, node: Node) -> _native.State:
        shape, place = self._blueprint.cache, self._graph.cache_layers[node]
        group = shape.groups[place[0]]
        assert isinstance(group, RecurrentStateSpec)
        return _native.State(self._pool, group.floats, group.per_block, shape.first_piece(*place))

    @contextmanager
    def _scratch(self, width: int, rows: int = 1) -> Iterator[Floats]:
        """Lend a temporary buffer with `rows` rows for each token of the step."""
        buffer = self._buffers.take(rows * self._blueprint.max_rows, width)
        yield buffer
        self._buffers.give_back(buffer)

    def _rows(self, value: Node | RopeTable | None) -> Rows:
        return Rows() if value is None or isinstance(value, ops.CacheWrite) else Rows(self._values[value])

    def _matrix(self, packing: Packing) -> _native.Matrix:
        kind, grouping = packing.encoding, _native.Grouping()
        if isinstance(kind, Grouping):
            grouping = grouped_panels.native(kind)
        stored = _native.Type.grouped if isinstance(kind, Grouping) else _native.Type[kind]
        shape = packing.outputs, packing.inputs, packing.gated
        return _native.Matrix(self._packed[packing], stored, *shape, self._dot_product, grouping)

    def _norm(self, norm: RMSNorm | None) -> _native.Norm:
        if norm is None:
            return _native.Norm(Vector(), 0.0, 0)
        return _native.Norm(self._vector(norm.weight), norm.eps, norm.size)

    def _vector(self, weight: Weight | None) -> Vector:
        if weight is None:
            return Vector()
        self._vectors.append(weight.read().ravel())
        return Vector(self._vectors[-1])
