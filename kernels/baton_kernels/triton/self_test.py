"""Checks a model's own kernels against the reference before it serves, since a compiler can get one wrong.

Two short steps run on the card. The first node of each kind is computed again on the host, from the inputs
that the card gave it, so no error builds up and few weights are read.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count, islice

import torch
from torch import Tensor

from baton_kernels import fusion, ops
from baton_kernels.backend import BackendError
from baton_kernels.cache import CacheShape
from baton_kernels.graph import Graph, find_fields
from baton_kernels.ops import Node, Projection
from baton_kernels.reference import ops as reference
from baton_kernels.reference.cache import layers_in
from baton_kernels.step import BlocksAt, Chunk
from baton_kernels.weights import Weight

Compute = Callable[[Node, Mapping[Node, Tensor]], Tensor]

_TOKENS, _FIRST_STEP = 15, 12  # all in one block
_OUTPUTS = 256  # the last of a matrix, so that the tile at its edge is among them
_MAX_ERROR = 0.1  # relative. Rounding to bfloat16 gives about 0.005, and a faulty kernel about 1


def trial_steps(shape: CacheShape, vocabulary: int) -> list[Chunk]:
    """A prompt that saves its state twice, and a step that goes on from its KV and state."""
    ids, tokens = count(1), [at % vocabulary for at in range(_TOKENS)]
    windows = [BlocksAt(0, [*islice(ids, table.columns)]) for table in shape.tables[1:] if not table.is_state]
    halfway, state = ([*islice(ids, shape.state_blocks)] for _ in range(2))
    saves = [BlocksAt(_FIRST_STEP // 2, halfway), BlocksAt(_FIRST_STEP, state)] if state else []
    return [
        Chunk(tokens[:_FIRST_STEP], 0, [0], 0, _FIRST_STEP, windows, (), saves),
        Chunk(tokens[_FIRST_STEP:], _FIRST_STEP, [0], 0, _TOKENS - _FIRST_STEP, windows, state),
    ]


class _ExactWeights(reference.Weights):
    """Each is read when it is first used, and nothing is rounded."""

    def __missing__(self, weight: Weight) -> Tensor:
        self[weight] = torch.tensor(weight.read())
        return self[weight]

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        bias = 0 if projection.bias is None else self[projection.bias]
        return x @ self[projection.weight].T + bias


def _kind(node: Node) -> tuple[object, ...]:
    """Nodes of one kind run the same compiled kernels."""
    return (
        type(node),
        node.width,
        tuple((name, source.width) for name, source in node.inputs.items()),
        frozenset((weight.shape, weight.encoding) for weight in find_fields(Weight, node)),
        frozenset(find_fields(ops.Activation, node)),
        getattr(node, "window", None),
    )


def _needs_other_ranks(node: Node) -> bool:
    return isinstance(node, ops.AllGather) or (isinstance(node, ops.Experts) and bool(node.hidden_shares))


class SelfTest:
    def __init__(self, graph: Graph, shape: CacheShape) -> None:
        """`graph` is fused."""
        firsts = {_kind(node): node for node in reversed(graph.nodes) if not _needs_other_ranks(node)}
        self._checked = {*firsts.values()} | {n.kv for n in firsts.values() if isinstance(n, ops.Attention)}
        self._weights = _ExactWeights()
        pool = torch.empty(shape.max_blocks(_TOKENS, _TOKENS), shape.block_bytes, dtype=torch.uint8)
        self._layers, self._states = layers_in(pool, graph, shape)

    def checked(self, compute: Compute, chunk: Chunk) -> Compute:
        """Wrap `compute`, which runs one of the `trial_steps`, so that it raises at a wrong result."""
        step, rows = (
            reference.StepEvaluator(self._weights, self._layers, self._states, [chunk]),
            len(chunk.tokens),
        )

        def compute_and_check(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
            result = compute(node, values)
            if node in self._checked:
                # Each row of experts reads other weights.
                first = rows - 1 if isinstance(node, ops.Experts) else 0
                inputs = {source: values[source][first:rows].float().cpu() for source in node.inputs.values()}
                self._check(step, node, inputs, result[first:rows].float().cpu())
            return result

        return compute_and_check

    def _check(
        self, step: reference.StepEvaluator, node: Node, values: dict[Node, Tensor], found: Tensor
    ) -> None:
        def evaluate(own: Node) -> Tensor:
            if own not in values:
                for source in own.inputs.values():
                    evaluate(source)
                values[own] = step.compute(own, values)
            return values[own]

        part, found = _affordable_part(node, values, found)
        plain = fusion.unfused(part)
        if isinstance(node, ops.CacheWrite):  # attention's check shows what it wrote
            self._layers[plain] = self._layers[node]
            evaluate(plain)
            return
        # By halves, since a route has its experts' numbers in one and their small weights in the other.
        for own, expected in zip(found.chunk(2, 1), evaluate(plain).chunk(2, 1), strict=True):
            error = (own - expected).norm() / expected.norm().clamp(min=1e-30)
            if expected.isfinite().all() and not error <= _MAX_ERROR:
                raise BackendError(
                    f"On this card the kernel for {type(node).__name__} differs from the reference by "
                    f"{error:.0%}, so answers would be wrong. Use --backend cpu or another version of "
                    "Triton, and please report it."
                )


def _affordable_part(node: Node, values: Mapping[Node, Tensor], found: Tensor) -> tuple[Node, Tensor]:
    """A part that reads few weights, and the card's result for it. A residual would hide an error."""
    match node:
        case ops.Embed(table):
            return ops.Embed(table[:_TOKENS]), found
        case ops.Linear(projection=projection, up=up, residual=residual):
            last = slice(-_OUTPUTS, None)
            part = replace(node, projection=projection[last], up=up and up[last], residual=None)
            return part, (found if residual is None else found - values[residual])[:, last]
        case ops.Experts(onto=Node() as onto):
            return replace(node, onto=None), found - values[onto]
    return node, found
