"""The multi-token prediction (MTP) heads that some checkpoints ship, as a draft model of one layer.

A head takes a token and the hidden state from which it was sampled, and predicts the token after it. It is
one more layer of its model's family, between that model's embedding and LM head. So it is traced by the
family's own `forward`, over renamed tensors. For the next token, it takes its own hidden state.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from baton_config.settings import StartupError
from baton_engine import models
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Tensors
from baton_engine.models.blocks import linear, rms_norm
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.weights import Weight


class _Layout(NamedTuple):
    """The names of a head's modules. All but `head` are relative to it."""

    head: str  # where {layers} is the model's number of layers
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    norm_shift: float = 0.0


_QWEN = _Layout("mtp", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", 1.0)
_NEXT_N = _Layout("model.layers.{layers}", "", "enorm", "hnorm", "eh_proj", "shared_head.norm")
_LAYOUTS = MappingProxyType(
    dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _NEXT_N)
    | dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), _QWEN)
)
# In every family, the head's layer has full attention, and has experts if the model has any.
_ONE_LAYER = MappingProxyType(
    {
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "first_k_dense_replace": 0,
        "mlp_layer_types": None,
        "mlp_only_layers": None,
    }
)


@dataclass(frozen=True)
class _Renamed:
    """A checkpoint's tensors, with some prefixes of their names standing for others."""

    tensors: Tensors
    prefixes: Mapping[str, str]

    def _stored_name(self, name: str) -> str:
        for prefix, stored in self.prefixes.items():
            if name.startswith(prefix):
                return stored + name.removeprefix(prefix)
        return name

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self.tensors

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        return self.tensors.weight(self._stored_name(name), shape)

    def ignore(self, prefix: str) -> None:
        self.tensors.ignore(self._stored_name(prefix))


def with_hidden_states(graph: Graph) -> Graph:
    """Make the LM head's input an output too. That adds no node, so the model keeps its digest and bits."""
    assert isinstance(graph.logits, ops.Linear)
    return Graph({**graph.outputs, "hidden_states": graph.logits.x})


def trace_head(config: Config, tensors: Tensors) -> Graph:
    """Trace the checkpoint's first head. It drafts every token, so any further heads go unused."""
    if not (layout := _LAYOUTS.get(config.get("model_type"))):
        raise StartupError(
            f"Baton has no MTP head for models of type {config.get('model_type')!r}, only for "
            f"{', '.join(_LAYOUTS)}. Use a draft model, or leave out --speculative-config."
        )
    head = Module(config, tensors)[layout.head.format(layers=config.layers)]
    prefixes = {"model.layers.0.": head.prefix + layout.layer, "model.norm.": head[layout.final_norm].prefix}

    def with_hidden_input(_: ops.Node, node: ops.Node) -> ops.Node:
        if not isinstance(node, ops.Embed):
            return node
        embedded = rms_norm(node, head[layout.embedding_norm], shift=layout.norm_shift)
        hidden = rms_norm(ops.HiddenStates(node.width), head[layout.hidden_norm], shift=layout.norm_shift)
        return linear(ops.Concat(embedded, hidden, 1), head[layout.projection], node.width)

    try:
        graph = models.trace(Config({**config.values, **_ONE_LAYER}), _Renamed(tensors, prefixes))
        return with_hidden_states(graph.rewritten(with_hidden_input))
    except StartupError as error:
        raise StartupError(f"{error} Many fine-tunes and conversions leave the head out.") from None
