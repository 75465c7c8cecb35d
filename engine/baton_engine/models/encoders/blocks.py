"""The building blocks that text encoders share."""

from math import sqrt
from types import MappingProxyType

from baton_engine.checkpoint.config import Config
from baton_engine.models.blocks import project, projection
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.ops import Activation, Node, Projection
from baton_kernels.weights import Weight

TOKENS, POSITIONS, TOKEN_TYPES = range(3)  # the columns of `EncoderInputs.ids`

_ACTIVATIONS = MappingProxyType({
    "gelu": Activation("gelu"), "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"), "relu": Activation("relu"), "silu": Activation("silu"),
})  # fmt: skip


def activation(config: Config, key: str) -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS)]


def tanh(x: Node) -> Node:
    return ops.Softcap(x, 1.0)


def lookup(table: Module, rows_key: str, column: int) -> Node:
    """Embed one column of the ids. The config's `rows_key` gives the table's size."""
    return ops.Embed(table.weight(table.config.count(rows_key), table.config.count("hidden_size")), column)


def multi_head_attention(x: Node, *qkv: Module, distance_bias: Weight | None = None) -> Node:
    """Project `x` to queries, keys and values, and let every token attend to its whole sequence."""
    q, k, v = project(x, *(projection(module, x.width, x.width, bias=True) for module in qkv))
    head_size = qkv[0].config.head_size
    return ops.SelfAttention(q, k, v, head_size, 1 / sqrt(head_size), distance_bias=distance_bias)


def head_linear(x: Node, module: Module, outputs: int, *, bias: bool = True) -> Node:
    """Apply a linear layer to pooled rows. It stays in float32, since it runs only once for a sequence."""
    stored = projection(module, outputs, x.width, bias=bias)
    return ops.Linear(x, Projection(stored.weight.encoded("float32"), stored.bias))
