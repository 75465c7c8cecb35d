"""sentence-transformers' pooling modes, and the layers that may follow them.

A mode that `ops.Pool` lacks is a mean of weighted rows. The weights come with a step as its hidden states.
"""

from collections.abc import Mapping
from functools import reduce
from math import sqrt
from types import MappingProxyType
from typing import Literal

import numpy as np

from baton_config.settings import StartupError
from baton_engine.checkpoint.pipeline import Dense, Layer, LayerNorm, Normalize, Pooling
from baton_engine.models.blocks import layer_norm
from baton_engine.models.encoders.blocks import head_linear, tanh
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.ops import Activation, Node
from baton_kernels.step import Ints
from baton_kernels.weights import Floats, constant

LAST_UNPADDED = "last_unpadded"  # a mode: the last token that is not the padding token

_PLAIN: Mapping[str, Literal["first", "last", "mean", "max"]] = MappingProxyType(
    {"cls": "first", "lasttoken": "last", "mean": "mean", "max": "max"}
)
_ACTIVATIONS = MappingProxyType({
    "GELU": Activation("gelu"), "ReLU": Activation("relu"), "SiLU": Activation("silu"),
    "Sigmoid": Activation("sigmoid"),
})  # fmt: skip


def weighted_modes(pooling: Pooling) -> list[str]:
    """List the modes that need a weight for each token, in the order of their columns."""
    plain = _PLAIN if pooling.include_prompt else ["lasttoken"]
    return [mode for mode in pooling.modes if mode not in plain]


def pool(x: Node, pooling: Pooling) -> Node:
    if "max" in (weighted := weighted_modes(pooling)):
        raise StartupError("Baton cannot run a model that combines max pooling with include_prompt false.")
    weights = ops.HiddenStates(len(weighted))

    def pooled(mode: str) -> Node:
        if mode not in weighted:
            return ops.Pool(x, _PLAIN[mode])
        column = weighted.index(mode)
        return ops.Pool(ops.Glu(ops.Slice(weights, column, column + 1), x, Activation("identity")), "mean")

    return reduce(lambda left, right: ops.Concat(left, right, 1), map(pooled, pooling.modes))


def token_weights(mode: str, tokens: Ints, num_skipped: int, padding_token: int | None) -> Floats:
    """Weigh a sequence's rows so that their mean is the mode's result. The first `num_skipped` get none."""
    places = np.arange(len(tokens))
    counts = (places >= num_skipped).astype(np.int64)
    if mode == "cls":
        counts = places == num_skipped
    elif mode == LAST_UNPADDED:
        counts = places == (places * (tokens != padding_token)).max()
    elif mode == "weightedmean":
        counts = counts * (places + 1)
    total = int(counts.sum())
    divisor = sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return np.array(counts * len(tokens) / divisor, np.float32)


def apply_layer(x: Node, layer: Layer, model: Module) -> Node:
    match layer:
        case Dense(path, outputs, bias, activation):
            x = head_linear(x, model[path]["linear"], outputs, bias=bias)
            if activation == "Identity":
                return x
            return tanh(x) if activation == "Tanh" else ops.Activate(x, _ACTIVATIONS[activation])
        case LayerNorm(path):
            return layer_norm(x, model[path]["norm"], 1e-5)
        case Normalize():  # a vector's length is its root mean square times the root of its width
            return ops.Norm(x, ops.RMSNorm(constant(np.full(x.width, 1 / sqrt(x.width), np.float32)), 1e-24))
