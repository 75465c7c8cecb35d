"""Checks a model's kernels against the reference back end at startup, in case the compiler got one wrong.

Short steps run on the GPU. The first node of each kind is recomputed on the host from the GPU's own
inputs, so errors do not accumulate and few weights are read.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from baton_kernels import fusion, ops
from baton_kernels.adapter_parts import lora_sites, room_of
from baton_kernels.backend import AdapterPart, BackendError, LowRank, Replacement
from baton_kernels.cache import CacheShape
from baton_kernels.encoder import EncoderInputs
from baton_kernels.graph import Graph, find_fields
from baton_kernels.ops import Node, Projection
from baton_kernels.reference import ops as reference
from baton_kernels.reference.cache import KVLayerView, StateLayerView, layers_in
from baton_kernels.step import ROPE_AXES, BlocksAt, Chunk, ImageRows
from baton_kernels.weights import Floats, Weight

Compute = Callable[[Node, Mapping[Node, Tensor]], Tensor]

_TOKENS, _FIRST_STEP = 15, 12  # all in one block
_OUTPUTS = 256  # only a matrix's last outputs are checked, which include its edge tile
_MAX_ERROR = 0.1  # relative. Rounding to bfloat16 gives about 0.005, and a faulty kernel about 1


def trial_steps(shape: CacheShape, vocabulary: int) -> tuple[Chunk, Chunk]:
    """Build a prefill that saves its state twice, and a second step that resumes from its KV and state."""
    ids, tokens = count(1), [at % vocabulary for at in range(_TOKENS)]
    windows = [BlocksAt(0, [*islice(ids, table.columns)]) for table in shape.tables[1:] if not table.is_state]
    halfway, state = ([*islice(ids, shape.state_blocks)] for _ in range(2))
    saves = [BlocksAt(_FIRST_STEP // 2, halfway), BlocksAt(_FIRST_STEP, state)] if state else []
    return (
        Chunk(tokens[:_FIRST_STEP], 0, [0], 0, _FIRST_STEP, windows, (), saves),
        Chunk(tokens[_FIRST_STEP:], _FIRST_STEP, [0], 0, _TOKENS - _FIRST_STEP, windows, state),
    )


def with_trial_image(chunk: Chunk, width: int) -> Chunk:
    """Put an image in the middle of a chunk, and give each RoPE axis positions of its own."""
    length = len(chunk.tokens)
    positions = np.arange(length) * np.arange(1, 1 + ROPE_AXES)[:, None]
    return chunk._replace(images=[ImageRows(1, _noise(length - 2, width))], rope_positions=positions)


def trial_sequences(graph: Graph, max_rows: int, max_sequences: int) -> EncoderInputs:
    """Build an encoder's step of up to two short sequences."""
    run = graph.pool_size or 1
    lengths = run * np.array([-(-_FIRST_STEP // run), -(-_TOKENS // run)][:max_sequences])
    lengths = lengths if lengths.sum() <= max_rows else np.array([run])
    ids = np.tile(np.arange(lengths.sum()) % _TOKENS, (graph.id_columns, 1))
    hidden_states = None
    for node in graph.nodes:
        if isinstance(node, ops.Embed):
            ids[node.column] %= len(node.table)
        elif isinstance(node, ops.HiddenStates):
            hidden_states = _noise(lengths.sum(), node.width)
    return EncoderInputs(lengths, ids, hidden_states)


def _noise(rows: int, width: int) -> Floats:
    """Return values between -1 and 1 that are the same with every version of numpy."""
    return (np.arange(rows * width).reshape(rows, width) ** 2 % 1009 / 504 - 1).astype(np.float32)


def _trial_parts(node: Node) -> Iterator[tuple[int, AdapterPart]]:
    """Yield the targets of a node, each with something that an adapter could bring for it."""
    for targets, inputs, outputs in lora_sites(node):
        for own in filter(None, targets):
            a, b = _noise(own.rank, inputs), _noise(own.first_output + outputs, own.rank)
            yield own.target, LowRank(a / inputs**0.5, b / own.rank**0.5)
    if isinstance(node, ops.Replaced):
        capacity, width = room_of(node)
        ids = np.arange(min(capacity, _TOKENS // 2)) + getattr(node, "first_output", 0)
        yield node.target, Replacement(ids, _noise(len(ids), width))


class _ExactWeights(reference.Weights):
    """Weights that are read on first use, and multiplied without rounding."""

    def __missing__(self, weight: Weight) -> Tensor:
        self[weight] = torch.tensor(weight.read())
        return self[weight]

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        bias = 0 if projection.bias is None else self[projection.bias]
        return x @ self[projection.weight].T + bias


def _kind(node: Node) -> tuple[object, ...]:
    """Return a key that is equal for nodes that run the same compiled kernels."""
    return (
        type(node),
        node.width,
        tuple((name, source.width) for name, source in node.inputs.items()),
        frozenset((weight.shape, weight.encoding) for weight in find_fields(Weight, node)),
        frozenset(find_fields(ops.Activation, node)),
        getattr(node, "window", None),
        getattr(node, "sees_whole_images", False),
    )


def _needs_other_ranks(node: Node) -> bool:
    return isinstance(node, ops.AllGather) or (isinstance(node, ops.Experts) and bool(node.hidden_shares))


class SelfTest:
    def __init__(self, fused: Graph, shape: CacheShape | None = None) -> None:
        self._graph = fused
        firsts = {_kind(node): node for node in reversed(fused.nodes) if not _needs_other_ranks(node)}
        self._checked = {*firsts.values()} | {n.kv for n in firsts.values() if isinstance(n, ops.Attention)}
        self._weights = _ExactWeights()
        self._layers: dict[Node, KVLayerView] = {}
        self._states: dict[Node, StateLayerView] = {}
        if shape:
            pool = torch.empty(shape.max_blocks(_TOKENS, _TOKENS), shape.block_bytes, dtype=torch.uint8)
            self._layers, self._states = layers_in(pool, fused, shape)
        # An adapter for the checked ops, which the chunks of slot 1 use.
        self.adapter = {target: part for node in self._checked for target, part in _trial_parts(node)}

    def checked(self, compute: Compute, chunk: Chunk) -> Compute:
        """Wrap `compute`, which runs one of the `trial_steps`, so that it raises on a wrong result."""
        adapters = {1: self.adapter}
        step = reference.StepEvaluator(self._weights, self._layers, self._states, [chunk], adapters=adapters)
        return self._checking(compute, step, len(chunk.tokens), chunk.outputs)

    def checked_encoder(self, compute: Compute, inputs: EncoderInputs) -> Compute:
        """Do the same for a `compute` that runs the `trial_sequences`."""
        step = reference.StepEvaluator.for_encoder(self._weights, inputs, "float32")
        rows = inputs.num_rows
        return self._checking(compute, step, rows, self._graph.output_rows(rows, len(inputs.lengths)))

    def _checking(self, compute: Compute, step: reference.StepEvaluator, rows: int, outputs: int) -> Compute:
        def on_host(node: Node, value: Tensor, first: int) -> Tensor:
            return value[first : outputs if node in self._graph.per_output else rows].float().cpu()

        def compute_and_check(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
            result = compute(node, values)
            if node in self._checked:
                # Check only one row of experts, since each row reads different weights.
                first = rows - 1 if isinstance(node, ops.Experts) else 0
                inputs = {source: on_host(source, values[source], first) for source in node.inputs.values()}
                self._check(step, node, inputs, on_host(node, result, first))
            return result

        return compute_and_check

    def _check(
        self, step: reference.StepEvaluator, node: Node, values: dict[Node, Tensor], found: Tensor
    ) -> None:
        def evaluate(target: Node) -> Tensor:
            if target not in values:
                for source in target.inputs.values():
                    evaluate(source)
                values[target] = step.compute(target, values)
            return values[target]

        part, found = _affordable_part(node, values, found)
        plain = fusion.unfused(part)
        if isinstance(node, ops.CacheWrite):  # the check of attention covers what this wrote
            self._layers[plain] = self._layers[node]
            evaluate(plain)
            return
        # Compare by halves, or a route's expert ids would drown out its much smaller weights.
        for actual, expected in zip(found.chunk(2, 1), evaluate(plain).chunk(2, 1), strict=True):
            error = (actual - expected).norm() / expected.norm().clamp(min=1e-30)
            if expected.isfinite().all() and not error <= _MAX_ERROR:
                raise BackendError(
                    f"On this card the kernel for {type(node).__name__} differs from the reference by "
                    f"{error:.0%}, so answers would be wrong. Use --backend cpu or another version of "
                    "Triton, and please report it."
                )


def _affordable_part(node: Node, values: Mapping[Node, Tensor], found: Tensor) -> tuple[Node, Tensor]:
    """Cut a node and its result down to few weights, and remove any residual, which would hide an error."""
    match node:
        case ops.Embed(table):
            return replace(node, table=table[:_TOKENS]), found
        case ops.Linear(projection=projection, up=up, residual=residual):
            last = slice(-_OUTPUTS, None)
            part = replace(node, projection=projection[last], up=up and up[last], residual=None)
            return part, (found if residual is None else found - values[residual])[:, last]
        case ops.Experts(onto=Node() as onto):
            return replace(node, onto=None), found - values[onto]
    return node, found
