"""Where in a model's graph an adapter's tensors go, and how they are fitted to the ops there.

An adapter has an A and a B for each of some modules, such as `q_proj`. A `Linear` of the graph may join
several modules, take a part of one, or reorder its rows. Its one `Lora` op gets the modules' A stacked, and a
block-diagonal B whose rows are in the `Linear`'s order. graph_pass.py makes the layout.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from baton_engine.adapters.adapter import MERGE_ADVICE, Adapter, AdapterError
from baton_engine.adapters.modules import ModuleRows
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import TracedTensors
from baton_kernels.backend import AdapterPart, LowRank, Replacement
from baton_kernels.step import Ints
from baton_kernels.weights import Floats

HEAD = "lm_head"


class ModuleOutputs(NamedTuple):
    """The outputs of a `Linear` that come from one module."""

    outputs: Ints
    source: ModuleRows  # with a row for each of those outputs


class EmbeddingLora(NamedTuple):
    """An embedding's A is a table that gives each token a short row, which a `Lora` op multiplies by B."""

    table: int  # the target of the `ReplacedEmbeddings` op
    width: int  # of its rows
    lora: int


@dataclass
class Replaceable:
    """A module whose weight an adapter may replace, or some rows of it."""

    shape: tuple[int, ...]
    targets: list[int] = field(default_factory=list)  # none if the settings leave no room
    shift: float = 0.0  # which the model adds to a norm's stored weights


class RoutedExperts(NamedTuple):
    num_experts: int
    is_gated: bool


@dataclass(frozen=True)
class AdapterLayout:
    """Where in a model's graph each module's adapter goes. Modules have their standard names."""

    max_rank: int
    max_trained_tokens: int
    tensors: TracedTensors
    config: Config
    # The outputs and inputs of each module that has room for LoRA matrices.
    shapes: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The width and the parts of each target.
    linears: dict[int, tuple[int, list[ModuleOutputs]]] = field(default_factory=dict)
    embeddings: dict[str, EmbeddingLora] = field(default_factory=dict)
    replaceable: dict[str, Replaceable] = field(default_factory=dict)
    experts: dict[str, RoutedExperts] = field(default_factory=dict)  # whether or not they have room

    def fit(
        self, modules: Mapping[str, LowRank], replaced: Mapping[str, Replacement] = MappingProxyType({})
    ) -> Adapter:
        """Make an adapter from float32 LoRA matrices, whose B includes the scaling, and replaced rows."""
        content, parts = hashlib.sha256(), dict[int, AdapterPart]()
        for name, own in sorted(modules.items()):
            self.check(name, own.a.shape, own.b.shape)
            content.update(f"{name} {own.a.shape} {own.b.shape}".encode())
            for matrix in own:
                content.update(_finite(name, matrix).data)
            if embedding := self.embeddings.get(name):
                parts |= _embedding_parts(embedding, own)
        for target, (width, sources) in self.linears.items():
            if adapted := [part for part in sources if part.source.module in modules]:
                parts[target] = _stacked(width, adapted, modules)
        for name, (ids, rows) in sorted(replaced.items()):
            self.check_replaced(name, len(ids))
            content.update(f"{name} rows {ids.tolist()}".encode())
            content.update(_finite(name, rows).data)
            module = self.replaceable[name]
            shifted = rows + np.float32(module.shift) if module.shift else rows
            parts |= dict.fromkeys(module.targets, Replacement(ids, shifted))
        return Adapter(content.hexdigest()[:32], parts)

    def check(self, name: str, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        """Refuse a module's matrices by its name and their shapes."""
        if name not in self.shapes:
            raise AdapterError(self._explain_unknown(name))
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
        if name in self.embeddings and a[0] > outputs:
            raise AdapterError(f"It has rank {a[0]} for {name}, whose rows are shorter. {MERGE_ADVICE}")

    def check_replaced(self, name: str, num_rows: int) -> None:
        """Refuse to replace so many rows of a `replaceable` module, if there is no room for them."""
        module = self.replaceable[name]
        if len(module.shape) == 1 and not module.targets:
            raise AdapterError(f"It replaces {name}. Start with --enable-lora-norms, to make room for that.")
        if len(module.shape) == 2 and num_rows > self.max_trained_tokens:
            raise AdapterError(
                f"It replaces {num_rows:,} rows of {name}, but --max-lora-trained-tokens is "
                f"{self.max_trained_tokens}. Raise that to {num_rows}."
            )

    def _explain_unknown(self, name: str) -> str:
        owner = name.rsplit(".", 2)[0]
        if owner in self.experts and f"{owner}.0.down_proj" not in self.shapes:
            return f"It adapts {owner}. Start with --enable-lora-experts, to make room for routed experts."
        if name in self.replaceable and len(self.replaceable[name].shape) == 2:
            return f"It adapts {name}. Start with --enable-lora-embeddings, to make room for that."
        if name.endswith((".mlp.input_linear", ".mlp.output_linear")):
            kind = "experts in this older layout"
        elif name.endswith(".kv_b_proj"):
            kind = "the matrices that latent attention absorbs"
        elif name.endswith((".conv1d", ".conv.conv")):
            kind = "convolutions"
        else:
            return f"It adapts {name}, which this model does not have. Use the model that it was trained on."
        return f"It adapts {name}, and Baton applies no adapters to {kind}. {MERGE_ADVICE}"


def _finite(name: str, matrix: Floats) -> Floats:
    if not np.isfinite(matrix).all():
        raise AdapterError(f"Its tensors for {name} hold NaN or infinity. Use an earlier checkpoint.")
    return np.ascontiguousarray(matrix, "<f4")


def _embedding_parts(embedding: EmbeddingLora, own: LowRank) -> dict[int, AdapterPart]:
    rank, vocabulary = own.a.shape
    table = np.zeros((vocabulary, embedding.width), np.float32)
    table[:, :rank] = own.a.T
    return {
        embedding.table: Replacement(np.arange(vocabulary), table),
        embedding.lora: LowRank(np.eye(rank, embedding.width, dtype=np.float32), np.ascontiguousarray(own.b)),
    }


def _stacked(width: int, parts: list[ModuleOutputs], modules: Mapping[str, LowRank]) -> LowRank:
    a, b = [], []
    for outputs, source in parts:
        own = modules[source.module]
        a.append(own.a[:, source.columns])
        b.append(np.zeros((width, len(own.a)), np.float32))
        b[-1][outputs] = own.b[source.rows]
    return LowRank(np.ascontiguousarray(np.concatenate(a)), np.concatenate(b, axis=1))
