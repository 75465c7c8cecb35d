"""Lowers a graph to the native ops of kernels/csrc/ops.h, and assigns each value a buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from baton_kernels import ops
from baton_kernels.adapter_parts import LoraSite
from baton_kernels.backend import BackendError, Blueprint
from baton_kernels.cache import Bytes, LayerShape
from baton_kernels.cpu import _native, cores, grouped_panels, memory
from baton_kernels.cpu._native import Rows, Vector
from baton_kernels.cpu.adapters import CpuAdapterSlots, LoraPart
from baton_kernels.cpu.grouped_panels import PANEL
from baton_kernels.cpu.packing import Packing
from baton_kernels.encoder import EncoderBlueprint
from baton_kernels.graph import Graph
from baton_kernels.groups import Grouping
from baton_kernels.ops import Activation, Node, Projection, RMSNorm, RopeTable
from baton_kernels.weights import Floats, Weight

Packer = Callable[[Sequence[Packing]], Mapping[Packing, Bytes]]
Kind = _native.ElementwiseKind

_IDENTITY = Activation("identity")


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
    kind: Kind, x: Rows, y: Rows, out: Rows, constant: float = 0, *,
    upper_bound: float = 0, period: int = 1, gating: Activation = _IDENTITY,
) -> _native.Elementwise:  # fmt: skip
    return _native.Elementwise(kind, x, y, constant, upper_bound, period, _activation(gating), out)


def native_cache(pool: Bytes, layer: LayerShape, compute: _native.Type, columns: int = 1) -> _native.Cache:
    sizes = layer.block_size, layer.heads, layer.head_size, layer.value_size
    part, stored = pool[:, layer.offset : layer.end], _native.Type[layer.dtype]
    return _native.Cache(part, stored, compute, *sizes, layer.table, columns, layer.column)


def _overwritten_input(graph: Graph, node: Node) -> Node | None:
    """Return the input whose buffer a node takes over, because it changes only some rows, in place."""
    match node:
        case (
            ops.Lora(onto=source)
            | ops.ReplacedLogits(onto=source)
            | ops.ReplacedEmbeddings(source)
            | ops.Splice(source)
        ) if graph.readers[source] == 1:
            return None if isinstance(source, ops.Slice) or source in graph.outputs.values() else source
    return None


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
    """Lowers the ops that language models and encoders share. A subclass adds its own, and makes the program.

    A native `Program` points into arrays which this object owns, so keep both alive.
    """

    def __init__(
        self, graph: Graph, blueprint: Blueprint | EncoderBlueprint, max_outputs: int, isa: str, pack: Packer
    ) -> None:
        self._graph = graph
        self._blueprint = blueprint
        self.threads = blueprint.threads or cores.default_threads()
        self._isa = isa
        self._type = _native.Type[blueprint.dtype]
        self._dot_product = _native.has_dot_product(isa)
        packings = list(dict.fromkeys(_packings(graph)))
        self._packed = pack(packings) if packings else {}
        slots = blueprint.adapter_slots if isinstance(blueprint, Blueprint) else 0
        self.adapters = CpuAdapterSlots(graph, blueprint.dtype, slots)
        self._buffers = _Buffers()
        self._values: dict[Node | RopeTable, Floats] = {}
        self._constants: list[Floats] = []
        self._ops: list[object] = []
        self._ops_for_cache = 0
        self.gathers: list[Gather] = []

        for table in graph.rope_tables:
            self._values[table] = self._buffers.take(blueprint.max_rows, 2 * table.pairs)
            rotations = [_native.Rotation(each.frequencies, each.factor) for each in table.rotations]
            self._ops.append(_native.Angles(rotations, table.axes, self._rows(table)))
        # Python fills this buffer before a step, so no earlier op may have used it.
        given = next((node for node in graph.nodes if isinstance(node, ops.HiddenStates)), None)
        if given:
            self._values[given] = self._buffers.take(blueprint.max_rows, given.width)
        self.hidden_input = self._values[given] if given else None
        on_outputs = False
        for count, node in enumerate(graph.nodes, 1):
            if on_outputs != (node in graph.per_output):
                on_outputs = not on_outputs
                self._ops.append(_native.UseRows(on_outputs))
            self._add(node, max_outputs if on_outputs else blueprint.max_rows)
            if count == len(graph.for_cache):
                self._ops_for_cache = len(self._ops)

    def _add(self, node: Node, rows: int) -> None:
        """Give a node its buffer, append its ops, and free the values that it is the last to read."""
        if overwritten := _overwritten_input(self._graph, node):
            self._values[node] = self._values[overwritten]
        elif isinstance(node, ops.Slice):
            self._values[node] = self._values[node.x][:, node.start : node.stop]
        elif not isinstance(node, ops.CacheWrite | ops.HiddenStates):
            self._values[node] = self._buffers.take(rows, node.width)
        self._ops += self._lower(node)
        for read in self._graph.last_reads[node]:
            if read is not overwritten and not isinstance(read, ops.Slice | ops.CacheWrite):
                self._buffers.give_back(self._values[read])

    def _program(self, output: Node, bounds: _native.Bounds) -> _native.Program:
        return _native.Program(
            self._isa, self._ops, self._ops_for_cache, self._rows(output), bounds, self.threads
        )

    def _lower(self, node: Node) -> Iterator[object]:
        out = self._rows(node)
        match node:
            case ops.Embed(table, column):
                yield _native.Embed(self._matrix(Packing((table,))), column, out)
            case ops.Linear(x, projection, norm, up, activation, residual):
                yield self._linear(self._rows(x), projection, out, up, activation, norm, residual)
            case ops.Norm(x, norm):
                yield _native.NormRope(self._heads(x, norm, None, x.width), out)
            case ops.LayerNorm(x, scales, bias, eps):
                yield _native.LayerNorm(self._rows(x), self._vector(scales), self._vector(bias), eps, out)
            case ops.Rope(x, rope, head_size):
                yield _native.NormRope(self._heads(x, None, rope, head_size), out)
            case ops.HeadLinear(x, weights):
                heads_in, heads_out = (np.split(self._values[each], len(weights), 1) for each in (x, node))
                for weight, head, own in zip(weights, heads_in, heads_out, strict=True):
                    yield self._linear(Rows(head), Projection(weight), Rows(own))
            case ops.Concat(x, y, count):
                yield _native.Concat(self._rows(x), self._rows(y), count, out)
            case ops.Route(x, _, scoring, normalize, selection_bias, scales, groups, top_groups):
                vectors = self._vector(selection_bias), self._vector(scales)
                sigmoid = scoring == "sigmoid"
                yield _native.Route(self._rows(x), sigmoid, normalize, *vectors, groups, top_groups, out)
            case ops.Experts():
                yield from self._experts(node)
            case ops.AllGather(x, shares):
                yield self._gather(Gather(self._values[x], shares, self._values[node]))
            case ops.Add(x, y):
                yield _elementwise(Kind.add, self._rows(x), self._rows(y), out)
            case ops.Glu(x, y, gating):
                yield _elementwise(Kind.glu, self._rows(x), self._rows(y), out, gating=gating)
            case ops.Activate(x, gating):
                yield _elementwise(Kind.activate, self._rows(x), Rows(), out, gating=gating)
            case ops.Clamp(x, low, high):
                yield _elementwise(Kind.clamp, self._rows(x), Rows(), out, low, upper_bound=high)
            case ops.Mul(x, factor):
                constant = factor.read().item() if isinstance(factor, Weight) else factor
                yield _elementwise(Kind.mul, self._rows(x), Rows(), out, constant)
            case ops.MulByPosition(x, beta, period):
                yield _elementwise(Kind.mul_by_position, self._rows(x), Rows(), out, beta, period=period)
            case ops.Softcap(x, cap):
                yield _elementwise(Kind.softcap, self._rows(x), Rows(), out, cap)
            case _ if not isinstance(node, ops.Slice | ops.HiddenStates):
                raise BackendError(
                    f"The CPU back end cannot run {type(node).__name__} in this kind of model."
                )

    def _experts(self, node: ops.Experts) -> Iterator[object]:
        x, route, out, top_k = self._rows(node.x), self._rows(node.route), self._rows(node), node.route.top_k
        first = node.experts[0]
        with self._scratch(len(first.gate.weight), top_k) as own, ExitStack() as stack:
            up = [
                self._linear(x, e.gate, Rows(own), e.up, node.activation, gate_is_up=not e.up)
                for e in node.experts
            ]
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
        *,
        gate_is_up: bool = False,
    ) -> _native.Linear:
        matrix, gating = self._matrix(_packing(projection, up)), _activation(activation or _IDENTITY)
        biases = self._vector(projection.bias), self._vector(up.bias if up else None)
        lora = self._lora(LoraSite.of(projection, up))
        return _native.Linear(
            x, self._norm(norm), matrix, *biases, gating, gate_is_up, self._rows(residual), out, lora
        )

    def _lora(self, site: LoraSite) -> _native.Lora:
        part = LoraPart(site)
        parts = _native.AdapterParts(self.adapters.parts[part]) if part.rank else _native.AdapterParts()
        return _native.Lora(parts, self._type, part.rank)

    def _heads(
        self, x: Node, norm: RMSNorm | None, rope: RopeTable | None, head_size: int, *, hadamard: bool = False
    ) -> _native.Heads:
        return _native.Heads(self._rows(x), self._norm(norm), self._rows(rope), head_size, hadamard)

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
        self._constants.append(weight.read().ravel())
        return Vector(self._constants[-1])
