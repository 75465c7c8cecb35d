"""The building blocks that vision towers share. A `Node` has one row for each patch, until it is pooled."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod, sqrt

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.models import rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node, Projection, Rope, RopeTable, Rotation, SelfAttention
from baton_kernels.weights import Stored, Weight


def vision_config(config: Config) -> Config:
    return Config(config.get("vision_config"))


def text_config(config: Config) -> Config:
    return Config(config.get("text_config"))


def vision_module(model: Module, name: str) -> Module:
    """Return a submodule whose config is the model's `vision_config`."""
    return replace(model[name], config=vision_config(model.config))


def reshaped(weight: Weight, *shape: int) -> Weight:
    assert isinstance(weight.view, Stored)  # only a matrix can be quantized, and none needs reshaping
    return replace(weight, view=replace(weight.view, shape=shape))


def convolution(module: Module, outputs: int, *kernel: int, bias: bool) -> Projection:
    """View a convolution whose stride is its kernel's size as the projection of each flattened patch."""
    matrix = reshaped(module.weight(outputs, *kernel), outputs, prod(kernel))
    return Projection(matrix, module.tensor("bias", outputs) if bias else None)


def even_head_size(config: Config, heads_key: str = "num_attention_heads") -> int:
    """Return the size of heads that divide the hidden size among them."""
    width, heads = config.count("hidden_size"), config.count(heads_key)
    if width % heads:
        raise StartupError(f"The vision tower's hidden_size of {width} does not divide into {heads} heads.")
    return Config({"hidden_size": width, "num_attention_heads": heads}).head_size


def rotary_attention(q: Node, k: Node, v: Node, table: RopeTable) -> Node:
    """Rotate whole heads of the queries and keys, and let every patch attend to all of its image."""
    size = 2 * table.pairs
    return SelfAttention(Rope(q, table, size), Rope(k, table, size), v, size, 1 / sqrt(size))


def frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    """Return a plain RoPE's frequencies for a whole head. Every second one gives those for half a head."""
    given = Config(config.get("rope_parameters", {}))
    given.choice("rope_type", ["axial", "default"])  # transformers reads the older "default" as "axial"
    if head_size % 4:
        raise StartupError(f"A 2D rope needs a head size that is a multiple of 4, but it is {head_size}.")
    plain = {"rope_theta": given.get("rope_theta"), "max_position_embeddings": 1}
    one_head = Config(plain | {"hidden_size": head_size, "num_attention_heads": 1})
    return rope.table(one_head, partial=False).rotations[0].frequencies


def axial_rope(first: Sequence[float], second: Sequence[float]) -> RopeTable:
    """Make a 2D RoPE, in which some pairs turn by the first column of the ids and the rest by the second."""
    return RopeTable((Rotation((*first, *second)),), (0,) * len(first) + (1,) * len(second))
