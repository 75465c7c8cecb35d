"""The pass that adds the ops of adapters to a graph. The views of each weight show which module it is."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np

from baton_engine.adapters.layout import (
    HEAD,
    AdapterLayout,
    EmbeddingLora,
    ModuleOutputs,
    Replaceable,
    RoutedExperts,
)
from baton_engine.adapters.modules import ModuleRows, module_rows, standard_name
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import TracedTensors
from baton_engine.settings import LoraSettings
from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.int4 import Searched
from baton_kernels.step import Ints
from baton_kernels.weights import Joined, Shifted, Sliced, Transposed, View, constant

_WITHIN_EXPERTS = re.compile(r"\.(experts\.|input_linear).*")


def add_adapter_ops(
    graph: Graph, tensors: TracedTensors, config: Config, settings: LoraSettings
) -> tuple[Graph, AdapterLayout]:
    """Give each `Linear` of the checkpoint a `Lora` op, and add the ops for the rarer kinds that are enabled.

    The graph must be encoded already: int4 chooses each matrix's bits by the ops around it.
    """
    layout = AdapterLayout(settings.max_lora_rank, settings.max_lora_trained_tokens, tensors, config)
    adapted = graph.rewritten(_Pass(graph, layout, settings).rewrite)
    assert HEAD in layout.shapes, "the graph was not traced over these tensors"
    return adapted, layout


class _Pass:
    """Rewrites one node at a time, and notes in the layout what it has added."""

    def __init__(self, graph: Graph, layout: AdapterLayout, settings: LoraSettings) -> None:
        self._graph = graph
        self._layout = layout
        self._settings = settings
        self._targets = count()
        self._indices = cache(np.arange)  # shared by thousands of experts
        # A tied weight has two names, of which the embedding's comes first.
        named = reversed(layout.tensors.weights.items())
        self._names = {weight.view: name.removesuffix(".weight") for name, weight in named}

    def rewrite(self, old: ops.Node, node: ops.Node) -> ops.Node:
        match node:
            case ops.Linear():
                return self._linear(node, is_head=old in self._graph.per_output)
            case ops.Embed():
                return self._embed(node)
            case ops.Norm():
                return self._norm(node)
            case ops.Experts():
                return self._experts(node)
        return node

    def _module_of(self, view: View) -> str | None:
        """Return the standard name of the checkpoint's tensor that a view begins with, if there is one."""
        if view in self._names:
            return standard_name(self._names[view])
        match view:
            case Searched(inner) | Transposed(inner) | Sliced(inner) | Joined((inner, *_)):
                return self._module_of(inner)
        return None

    def _lora_target(self, width: int, parts: list[ModuleOutputs]) -> int:
        self._layout.linears[target := next(self._targets)] = width, parts
        for _, source in parts:
            self._layout.shapes[source.module] = source.num_outputs, len(source.columns)
        return target

    def _replacing_target(self, name: str) -> int:
        self._layout.replaceable[name].targets.append(target := next(self._targets))
        return target

    def _linear(self, node: ops.Linear, *, is_head: bool) -> ops.Node:
        weight, every_row, parts = node.projection.weight, np.arange(node.width), dict[str, ModuleOutputs]()
        for matrix, outputs, rows in _origins(weight.view, every_row, every_row, self._names):
            # A tied head has the embedding's weight, and is a module of its own all the same.
            source = module_rows(HEAD if is_head else self._names[matrix], matrix.shape, self._layout.config)
            rows = source.rows[rows]
            if earlier := parts.get(source.module):
                outputs, rows = np.append(earlier.outputs, outputs), np.append(earlier.source.rows, rows)
            parts[source.module] = ModuleOutputs(outputs, source._replace(rows=rows))
        if not parts:
            return node
        target = self._lora_target(node.width, list(parts.values()))
        adapted = ops.Lora(node.x, node, target, self._layout.max_rank * len(parts))
        if is_head:
            self._layout.replaceable[HEAD] = Replaceable(weight.shape)
            if capacity := min(self._layout.max_trained_tokens, node.width):
                return ops.ReplacedLogits(node.x, self._replacing_target(HEAD), adapted, capacity)
        return adapted

    def _embed(self, node: ops.Embed) -> ops.Node:
        layout, vocabulary = self._layout, len(node.table)
        if not (name := self._module_of(node.table.view)):
            return node
        layout.replaceable[name] = Replaceable(node.table.shape)
        adapted: ops.Node = node
        if capacity := min(layout.max_trained_tokens, vocabulary):
            adapted = ops.ReplacedEmbeddings(node, self._replacing_target(name), capacity, vocabulary)
        if self._settings.enable_lora_embeddings:
            own = EmbeddingLora(next(self._targets), min(layout.max_rank, node.width), next(self._targets))
            layout.embeddings[name], layout.shapes[name] = own, (node.width, vocabulary)
            # The slice only gives the rows their width: an adapter that has a B replaces every one of them.
            rows = ops.ReplacedEmbeddings(ops.Slice(node, 0, own.width), own.table, vocabulary, vocabulary)
            adapted = ops.Lora(rows, adapted, own.lora, own.width)
        return adapted

    def _norm(self, node: ops.Norm) -> ops.Node:
        weight = node.norm.weight
        view, shift = weight.view, 0.0
        if isinstance(view, Shifted) and view not in self._names:
            shift, view = view.by, view.view
        if view not in self._names:
            return node
        name = standard_name(self._names[view])
        self._layout.replaceable.setdefault(name, Replaceable(weight.shape, shift=shift))
        if not self._settings.enable_lora_norms:
            return node
        # A norm multiplies by its weight last, so doing that apart changes no bit.
        ones = constant(np.ones(weight.shape, np.float32)).encoded("float32")
        unscaled = replace(node, norm=replace(node.norm, weight=ones))
        return ops.ReplacedScale(unscaled, self._replacing_target(name), weight)

    def _experts(self, node: ops.Experts) -> ops.Node:
        first = node.experts[0]
        if not (tensor := self._module_of(first.gate.weight.view)):
            return node
        owner = _WITHIN_EXPERTS.sub(".experts", tensor)
        self._layout.experts[owner] = RoutedExperts(len(node.experts), first.up is not None)
        if not self._settings.enable_lora_experts:
            return node

        def adapted(projection: ops.Projection, module: str) -> ops.Projection:
            outputs, inputs = map(self._indices, projection.weight.shape)
            whole = ModuleOutputs(outputs, ModuleRows(f"{owner}.{module}", len(outputs), outputs, inputs))
            lora = ops.LoraTarget(self._lora_target(len(outputs), [whole]), self._layout.max_rank)
            return replace(projection, lora=lora)

        experts = (
            ops.Expert(
                adapted(own.gate, f"{index}.gate_proj" if own.up else f"{index}.up_proj"),
                own.up and adapted(own.up, f"{index}.up_proj"),
                adapted(own.down, f"{index}.down_proj"),
            )
            for index, own in enumerate(node.experts)
        )
        return replace(node, experts=tuple(experts))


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
