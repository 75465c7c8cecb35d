"""Fuses norms, RoPE, activations and residuals into adjacent ops. That saves memory traffic, bit for bit."""

from dataclasses import replace

from baton_kernels.graph import Graph
from baton_kernels.ops import (
    Activate,
    Add,
    Attention,
    CacheWrite,
    Glu,
    Linear,
    Lora,
    Node,
    Norm,
    RMSNorm,
    Rope,
    RopeTable,
)


def fuse(graph: Graph) -> Graph:
    # Gate and up go first: they read one norm, which then has a single reader.
    return _absorb_neighbours(_pair_gate_and_up(graph))


def fuse_lora(graph: Graph) -> Graph:
    """Move each `Lora` op into its projection, for a back end that can run that. It goes before `fuse`."""

    def rewrite(old: Node, node: Node) -> Node:
        match old, node:
            case Lora(), Lora(x, Linear() as linear) if linear.x is x and graph.readers[old.onto] == 1:
                return replace(linear, projection=replace(linear.projection, lora=old.lora))
        return node

    return graph.rewritten(rewrite)


def unfused(node: Node) -> Node:
    """Expand a fused node into the plain nodes that it replaces, over the same inputs."""

    def prepared(x: Node, norm: RMSNorm | None, rope: RopeTable | None = None, head_size: int = 0) -> Node:
        x = Norm(x, norm) if norm else x
        return Rope(x, rope, head_size) if rope else x

    match node:
        case Linear(x, projection, norm, up, activation, residual):
            x = prepared(x, norm)
            plain: Node = Linear(x, projection)
            if activation:
                plain = Glu(plain, Linear(x, up), activation) if up else Activate(plain, activation)
            return Add(residual, plain) if residual else plain
        case CacheWrite(k, _, head_size, norm, rope):
            return replace(node, k=prepared(k, norm, rope, head_size), norm=None, rope=None)
        case Attention(x, kv, norm=norm, rope=rope):
            return replace(node, x=prepared(x, norm, rope, kv.head_size), norm=None, rope=None)
    return node


def _pair_gate_and_up(graph: Graph) -> Graph:
    def rewrite(old: Node, node: Node) -> Node:
        match old, node:
            case Glu(), Glu(Linear() as gate, Linear() as up, activation) if (
                gate.x is up.x
                and gate.width == up.width
                and gate.projection.weight.encoding == up.projection.weight.encoding
                and graph.readers[old.x] == graph.readers[old.up] == 1
            ):
                return replace(gate, up=up.projection, activation=activation)
        return node

    return graph.rewritten(rewrite)


def _absorb_neighbours(graph: Graph) -> Graph:
    single_use: set[Node] = set()  # nodes that have one reader, which may therefore absorb them

    def peel(x: Node, head_size: int) -> tuple[Node, RMSNorm | None, RopeTable | None]:
        """Split rope(norm(x)) into its parts. The rope and the norm may each be absent."""
        norm = rope = None
        if isinstance(x, Rope) and x in single_use and x.head_size == head_size:
            rope, x = x.table, x.x
        if isinstance(x, Norm) and x in single_use:
            norm, x = x.norm, x.x
        return x, norm, rope

    def absorb(node: Node) -> Node:
        match node:
            case Linear(Norm(x, norm)) if node.x in single_use and norm.size == x.width:
                return replace(node, x=x, norm=norm)
            case Activate(Linear(activation=None, residual=None) as linear, activation) if (
                linear in single_use
            ):
                return replace(linear, activation=activation)
            case Add(residual, Linear(residual=None) as linear) if linear in single_use:
                return replace(linear, residual=residual)
            case CacheWrite():
                k, key_norm, rope = peel(node.k, node.head_size)
                return replace(node, k=k, norm=key_norm, rope=rope)
            case Attention():
                q, query_norm, rope = peel(node.x, node.kv.head_size)
                return replace(node, x=q, norm=query_norm, rope=rope)
        return node

    def rewrite(old: Node, node: Node) -> Node:
        node = absorb(node)
        if graph.readers[old] == 1:
            single_use.add(node)
        return node

    return graph.rewritten(rewrite)
