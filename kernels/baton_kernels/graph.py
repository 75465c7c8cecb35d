"""A model as a graph of ops, and what is derived from it: its digest, cache shape and memory needs."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from baton_kernels import cache, ops
from baton_kernels.cache import SLAB, CacheShape, GroupSpec
from baton_kernels.ops import Node, RopeTable
from baton_kernels.weights import Encoding, Source, Weight, bits

T = TypeVar("T")


def _parts(value: Any) -> dict[str, Any]:
    """Return a dataclass's constructor arguments by name."""
    return {name: getattr(value, name) for name in value.__match_args__}


def _storage(node: Node) -> Node:
    """Return the node that owns this one's memory. A slice is only a view."""
    return _storage(node.x) if isinstance(node, ops.Slice) else node


def find_fields(kind: type[T], value: object) -> Iterator[T]:
    """Yield every instance of `kind` in a node's fields, at any depth, without entering its input nodes."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from find_fields(kind, item)
    elif is_dataclass(value) and not isinstance(value, Weight | RopeTable):
        for part in _parts(value).values():
            yield from () if isinstance(part, Node) else find_fields(kind, part)


def _encoded(value: Any, encoding: Encoding) -> Any:
    if isinstance(value, Weight):
        return value if value.encoding else value.encoded(encoding if len(value.shape) == 2 else "float32")
    if isinstance(value, tuple):
        return tuple(_encoded(item, encoding) for item in value)
    if isinstance(value, Node | RopeTable) or not is_dataclass(value):
        return value
    return _with_encoded_parts(value, encoding)


def _with_encoded_parts(value: Any, encoding: Encoding) -> Any:
    return type(value)(**{name: _encoded(part, encoding) for name, part in _parts(value).items()})


def describe(value: object, names: Mapping[Any, int] | None = None) -> object:
    """Convert a value to plain data for hashing. A tensor becomes its digest, and a node `names[node]`.

    Class names and the order of fields are part of the result, so changing them moves every fingerprint.
    """
    if names and isinstance(value, Node | RopeTable):
        return names[value]
    if isinstance(value, Source):
        return value.digest()
    if isinstance(value, tuple):
        return [describe(item, names) for item in value]
    if is_dataclass(value):
        return type(value).__name__, describe(tuple(_parts(value).values()), names)
    return value


@dataclass(frozen=True)
class Graph:
    """A model's forward pass: the nodes that its named outputs depend on."""

    # A language model has "logits", and for an MTP head "hidden_states" too. An encoder has "embeddings".
    outputs: Mapping[str, Node]

    @property
    def logits(self) -> Node:
        return self.outputs["logits"]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """All nodes in topological order, each as late as possible. A model is too deep for recursion."""
        ordered: dict[Node, None] = {}
        path = list(self.outputs.values())[::-1]
        while path:
            pending = [node for node in path[-1].inputs.values() if node not in ordered]
            if pending:
                path.append(pending[0])
            else:
                ordered[path.pop()] = None
        return tuple(ordered)

    @cached_property
    def readers(self) -> Counter[Node]:
        return Counter(source for node in self.nodes for source in node.inputs.values())

    @cached_property
    def per_output(self) -> frozenset[Node]:
        """The nodes that have a row for each output of a step, and not for each token."""
        found: set[Node] = set()
        for node in self.nodes:
            if isinstance(node, ops.Outputs | ops.Pool) or not found.isdisjoint(node.inputs.values()):
                found.add(node)
        return frozenset(found)

    @cached_property
    def id_columns(self) -> int:
        """How many columns of `EncoderInputs.ids` an encoder reads."""
        embedded = (node.column for node in self.nodes if isinstance(node, ops.Embed))
        return 1 + max([-1, *embedded, *(axis for table in self.rope_tables for axis in table.axes)])

    @cached_property
    def image_width(self) -> int:
        """The width of the image rows that a language model takes, or 0 if it takes none."""
        return next((node.width for node in self.nodes if isinstance(node, ops.Splice)), 0)

    @cached_property
    def pool_size(self) -> int | None:
        """The rows that an encoder pools into one: 1 if it has no pool, and None for whole sequences."""
        return next((node.size for node in self.nodes if isinstance(node, ops.Pool)), 1)

    def output_rows(self, rows: int, sequences: int) -> int:
        """Return how many rows an encoder's output has, in a step of this size."""
        return rows // self.pool_size if self.pool_size else sequences

    @cached_property
    def for_cache(self) -> tuple[Node, ...]:
        """The nodes up to the last cache write, which are all that a step without outputs must run."""
        ends = (at + 1 for at, node in enumerate(self.nodes) if node in self.cache_layers)
        return self.nodes[: max(ends, default=1)]

    @cached_property
    def last_reads(self) -> Mapping[Node, list[Node]]:
        """For each node, the values that can be freed once it has run. Outputs are never freed."""
        last = {
            needed: node
            for node in self.nodes
            for source in node.inputs.values()
            for needed in (source, _storage(source))
        }
        freed: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        kept = {needed for output in self.outputs.values() for needed in (output, _storage(output))}
        for source, node in last.items():
            if source not in kept:
                freed[node].append(source)
        return freed

    @cached_property
    def rope_tables(self) -> tuple[RopeTable, ...]:
        return tuple(dict.fromkeys(table for node in self.nodes for table in find_fields(RopeTable, node)))

    @cached_property
    def _cache_groups(self) -> Mapping[GroupSpec, list[Node]]:
        """The cache's layers, grouped by shape. If none has full attention, all are stored as if they did."""
        windows: dict[Node, float] = {}
        for node in self.nodes:
            if isinstance(node, ops.Attention):
                windows[node.kv] = max(windows.get(node.kv, 0), node.window or math.inf)
        has_full, groups = math.inf in windows.values(), defaultdict[GroupSpec, list[Node]](list)
        for node in self.nodes:
            match node:
                case ops.CacheWrite():
                    shape = 0, node.all_heads or node.heads, node.head_size, node.value_size
                    if has_full and (window := windows.get(node, math.inf)) < math.inf:
                        groups[cache.SlidingWindowSpec(*shape, int(window))].append(node)
                    else:
                        groups[cache.FullAttentionSpec(*shape)].append(node)
                case ops.Conv():
                    pieces, history = -(-node.width // SLAB), node.weight.shape[1] - 1
                    groups[cache.RecurrentStateSpec(0, pieces, SLAB * history)].append(node)
                case ops.Scan():
                    pieces = node.heads * -(-node.width // node.heads // SLAB)
                    groups[cache.RecurrentStateSpec(0, pieces, SLAB * node.key_size)].append(node)
        return groups

    @cached_property
    def cache_layers(self) -> Mapping[Node, tuple[int, int]]:
        """For each node that writes to the cache, its group, and its layer in that group."""
        return {
            node: (group, layer)
            for group, nodes in enumerate(self._cache_groups.values())
            for layer, node in enumerate(nodes)
        }

    def cache_shape(self, dtype: str, block_size: int) -> CacheShape:
        groups = (replace(group, layers=len(nodes)) for group, nodes in self._cache_groups.items())
        return CacheShape.of(dtype, block_size, groups)

    def digest(self) -> str:
        """Hash every op and weight. RoPE's frequencies are hashed elsewhere, so a mismatch can name them."""
        names = {each: at for at, each in enumerate((*self.nodes, *self.rope_tables))}
        content = hashlib.sha256()
        for node in self.nodes:
            described = type(node).__name__, describe(tuple(_parts(node).values()), names)
            content.update(repr(described).encode())
        return content.hexdigest()[:32]

    def weight_bytes(self) -> int:
        weights = {weight for node in self.nodes for weight in find_fields(Weight, node)}
        return round(sum(math.prod(each.shape) * bits(each.encoding or "float32") for each in weights) / 8)

    def activation_bytes(self, rows: int, outputs: int) -> int:
        """Return the peak memory of the activations in a step of `rows` tokens and `outputs` outputs."""

        def floats(node: Node) -> int:
            count = outputs if node in self.per_output else rows
            return 0 if isinstance(node, ops.Slice) else count * node.width

        live = peak = 0
        for node in self.nodes:
            live += floats(node)
            inner = 0
            if isinstance(node, ops.Experts):
                inner = rows * node.route.top_k * (len(node.experts[0].gate.weight) + node.width)
            peak = max(peak, live + inner)
            live -= sum(map(floats, self.last_reads[node]))
        return 4 * peak

    def evaluate(
        self, compute: Callable[[Node, Mapping[Node, T]], T], output: str = "logits", cache_only: bool = False
    ) -> T:
        """Run `compute` on each node in order, and return the value of `output`.

        With `cache_only` it stops after the last cache write, and the result means nothing.
        """
        if cache_only:
            return self._run(compute, self.for_cache)[self.for_cache[-1]]
        return self.evaluate_all(compute)[output]

    def evaluate_all(self, compute: Callable[[Node, Mapping[Node, T]], T]) -> dict[str, T]:
        """Like `evaluate`, but return the value of every output."""
        values = self._run(compute, self.nodes)
        return {name: values[node] for name, node in self.outputs.items()}

    def _run(self, compute: Callable[[Node, Mapping[Node, T]], T], nodes: tuple[Node, ...]) -> dict[Node, T]:
        values: dict[Node, T] = {}
        for node in nodes:
            values[node] = compute(node, values)
            for read in self.last_reads[node]:
                del values[read]
        return values

    def rewritten(self, rewrite: Callable[[Node, Node], Node]) -> "Graph":
        """Replace each node with `rewrite(node, copy)`, where the copy reads the rewritten inputs."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            rewired: dict[str, Any] = {name: new[source] for name, source in node.inputs.items()}
            new[node] = rewrite(node, type(node)(**_parts(node) | rewired))
        return Graph({name: new[node] for name, node in self.outputs.items()})

    def encoded(self, matrices: Encoding, tables: Encoding) -> "Graph":
        """Give an encoding to every weight that the model left open. Vectors stay float32."""
        return self.rewritten(
            lambda _, node: _with_encoded_parts(node, tables if isinstance(node, ops.Embed) else matrices)
        )
