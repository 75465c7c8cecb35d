"""The pass that adds LoRA ops to a graph, and the layout by which an adapter's matrices are fitted to them.

An adapter has an A and a B for each of some modules, such as `q_proj`. A `Linear` of the graph may join
several modules, take a part of one, or reorder its rows, all of which the views of its weight show. Its one
`Lora` op gets the modules' A stacked, and a block-diagonal B whose rows are in the `Linear`'s order.
"""

import hashlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton_engine.adapters.adapter import MERGE_ADVICE, Adapter, AdapterError
from baton_engine.adapters.modules import ModuleRows, module_rows
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import TracedTensors
from baton_kernels import ops
from baton_kernels.backend import LowRank
from baton_kernels.graph import Graph
from baton_kernels.int4 import Searched
from baton_kernels.step import Ints
from baton_kernels.weights import Joined, Sliced, View

HEAD = "lm_head"


class _Part(NamedTuple):
    """The outputs of a `Linear` that come from one module."""

    outputs: Ints
    source: ModuleRows  # with a row for each of those outputs


@dataclass(frozen=True)
class AdapterLayout:
    """Where in a model's graph each module's adapter goes."""

    max_rank: int
    shapes: Mapping[str, tuple[int, int]]  # the outputs and inputs of each module that can have an adapter
    tensors: TracedTensors
    _targets: tuple[tuple[int, list[_Part]], ...]  # the width and the parts of each `Lora` op

    def fit(self, modules: Mapping[str, LowRank]) -> Adapter:
        """Make an adapter from the float32 matrices of some modules. Each B includes its scaling."""
        content = hashlib.sha256()
        for name, own in sorted(modules.items()):
            self.check(name, own.a.shape, own.b.shape)
            if not (np.isfinite(own.a).all() and np.isfinite(own.b).all()):
                raise AdapterError(
                    f"Its matrices for {name} hold NaN or infinity. Use an earlier checkpoint."
                )
            content.update(f"{name} {own.a.shape} {own.b.shape}".encode())
            for matrix in own:
                content.update(np.ascontiguousarray(matrix, "<f4").data)
        matrices = {
            target: _stacked(width, adapted, modules)
            for target, (width, parts) in enumerate(self._targets)
            if (adapted := [part for part in parts if part.source.module in modules])
        }
        return Adapter(content.hexdigest()[:32], matrices)

    def check(self, name: str, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        """Refuse a module's matrices by its name and their shapes."""
        if name not in self.shapes:
            raise AdapterError(_explain_unknown(name))
        outputs, inputs = self.shapes[name]
        if not (len(a) == 2 and a[0] and a[1] == inputs and b == (outputs, a[0])):
            raise AdapterError(
                f"Its matrices for {name} have the shapes {a} and {b}, but that module has {inputs:,} inputs "
                f"and {outputs:,} outputs. Use the model that it was trained on."
            )
        if a[0] > self.max_rank:
            raise AdapterError(
                f"It has rank {a[0]} for {name}, but --max-lora-rank is {self.max_rank}. Raise that."
            )


def _explain_unknown(name: str) -> str:
    if ".experts" in name or name.endswith((".mlp.input_linear", ".mlp.output_linear")):
        kind = "routed experts"
    elif name.endswith(".kv_b_proj"):
        kind = "the matrices that latent attention absorbs"
    elif name.endswith((".conv1d", ".conv.conv")):
        kind = "convolutions"
    else:
        return f"It adapts {name}, which this model does not have. Use the model that it was trained on."
    return f"It adapts {name}, and Baton applies no adapters to {kind}. {MERGE_ADVICE}"


def _stacked(width: int, parts: list[_Part], modules: Mapping[str, LowRank]) -> LowRank:
    a, b = [], []
    for outputs, source in parts:
        own = modules[source.module]
        a.append(own.a[:, source.columns])
        b.append(np.zeros((width, len(own.a)), np.float32))
        b[-1][outputs] = own.b[source.rows]
    return LowRank(np.ascontiguousarray(np.concatenate(a)), np.concatenate(b, axis=1))


def add_lora_ops(
    graph: Graph, tensors: TracedTensors, config: Config, max_rank: int
) -> tuple[Graph, AdapterLayout]:
    """Follow each `Linear` that multiplies by the checkpoint's weights with a `Lora` op.

    The graph must be encoded already: int4 chooses each matrix's bits by the ops around it.
    """
    names = {weight.view: name.removesuffix(".weight") for name, weight in tensors.weights.items()}
    targets: list[tuple[int, list[_Part]]] = []

    def rewrite(old: ops.Node, node: ops.Node) -> ops.Node:
        if not isinstance(node, ops.Linear):
            return node
        every_row, parts = np.arange(node.width), dict[str, _Part]()
        for matrix, outputs, rows in _origins(node.projection.weight.view, every_row, every_row, names):
            # A tied head has the embedding's weight, and is a module of its own all the same.
            source = module_rows(HEAD if old in graph.per_output else names[matrix], matrix.shape, config)
            rows = source.rows[rows]
            if earlier := parts.get(source.module):
                outputs, rows = np.append(earlier.outputs, outputs), np.append(earlier.source.rows, rows)
            parts[source.module] = _Part(outputs, source._replace(rows=rows))
        if not parts:
            return node
        targets.append((node.width, list(parts.values())))
        return ops.Lora(node.x, node, len(targets) - 1, max_rank * len(parts))

    adapted = graph.rewritten(rewrite)
    sources = [part.source for _, parts in targets for part in parts]
    shapes = {source.module: (source.num_outputs, len(source.columns)) for source in sources}
    assert HEAD in shapes, "the graph was not traced over these tensors"
    return adapted, AdapterLayout(max_rank, shapes, tensors, tuple(targets))


def _origins(
    view: View, outputs: Ints, rows: Ints, named: Container[View]
) -> Iterator[tuple[View, Ints, Ints]]:
    """Follow some `rows` of a view, which give these `outputs`, to the checkpoint's matrices and rows."""
    if view in named:
        yield view, outputs, rows
    elif isinstance(view, Searched):
        yield from _origins(view.matrix, outputs, rows, named)
    elif isinstance(view, Sliced):
        yield from _origins(view.whole, outputs, view.rows.start + view.rows.step * rows, named)
    elif isinstance(view, Joined):
        for part in view.parts:
            if (is_inside := (rows >= 0) & (rows < part.shape[0])).any():
                yield from _origins(part, outputs[is_inside], rows[is_inside], named)
            rows = rows - part.shape[0]
