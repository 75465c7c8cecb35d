"""The building blocks that model families share. Every `Node` has one row per token: [tokens, width]."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import sqrt
from types import MappingProxyType

from baton_engine.checkpoint.config import Config
from baton_engine.models import rope as frequencies
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.graph import describe
from baton_kernels.ops import Activation, Node, Projection
from baton_kernels.weights import Weight, join

_SILU, _GELU = Activation("silu"), Activation("gelu_tanh")
_ACTIVATIONS = MappingProxyType(
    {"silu": _SILU, "swish": _SILU, "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}
)


def _embedding(model: Module, table: str) -> Weight:
    return model["model"][table].weight(model.config.vocabulary, model.config.count("hidden_size"))


def embed(model: Module, table: str = "embed_tokens") -> Node:
    return ops.Embed(_embedding(model, table))


def with_images(x: Node, model: Module) -> Node:
    """Put images' embeddings in place of their tokens', if the model is loaded with a vision tower."""
    return ops.Splice(x) if model.config.flag("takes_images") else x


def logits(
    x: Node, model: Module, *, shift: float = 0.0, norm: str = "norm", table: str = "embed_tokens"
) -> Node:
    """Apply the final norm and the LM head: [outputs, vocabulary]."""
    head, tied = _embedding(model, table), model.config.flag("tie_word_embeddings")
    if not tied or "lm_head.weight" in model:  # as in transformers, a stored head overrides tying
        stored = model["lm_head"].weight(*head.shape)
        head = head if tied and describe(stored) == describe(head) else stored
    return ops.Linear(rms_norm(ops.Outputs(x), model["model"][norm], shift=shift), Projection(head))


def softcap_logits(x: Node, config: Config) -> Node:
    key = "final_logit_softcapping"
    return ops.Softcap(x, config.number(key)) if config.get(key) else x


def rms_norm(x: Node, module: Module, width: int | None = None, *, shift: float = 0.0) -> Node:
    """Normalize the whole row, or each run of `width` values. `shift` is added to the stored weights."""
    weight = module.weight(width or x.width)
    return ops.Norm(x, ops.RMSNorm(weight + shift if shift else weight, module.config.number("rms_norm_eps")))


def layer_norm(x: Node, module: Module, eps: float, *, bias: bool = True) -> Node:
    return ops.LayerNorm(x, module.weight(x.width), module.tensor("bias", x.width) if bias else None, eps)


def projection(module: Module, outputs: int, inputs: int, *, bias: bool = False) -> Projection:
    return Projection(module.weight(outputs, inputs), module.tensor("bias", outputs) if bias else None)


def linear(x: Node, module: Module, outputs: int, *, bias: bool = False) -> Node:
    return ops.Linear(x, projection(module, outputs, x.width, bias=bias))


def split(x: Node, *widths: int) -> list[Node]:
    return [ops.Slice(x, end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


def joined(parts: Sequence[Projection]) -> Projection:
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(join(*(part.weight for part in parts)), join(*biases) if biases else None)


def head_rows(whole: Projection, heads: int, *parts: slice) -> Projection:
    """Take these slices of each head's output rows, as one projection."""
    size = len(whole.weight) // heads
    starts = range(0, len(whole.weight), size)
    return joined([whole[start : start + size][part] for start in starts for part in parts])


def project(x: Node, *projections: Projection) -> list[Node]:
    """Apply several projections to `x`. Neighbours with the same encoding are fused into one matmul."""
    values = []
    for _, run in groupby(projections, lambda part: part.weight.encoding):
        parts = list(run)
        values += split(ops.Linear(x, joined(parts)), *(len(part.weight) for part in parts))
    return values


def project_qkv(x: Node, module: Module, *, bias: bool = False, only: str = "qkv") -> list[Node]:
    widths = module.config.qkv_widths
    return project(
        x, *(projection(module[f"{name}_proj"], widths[name], x.width, bias=bias) for name in only)
    )


def rope(x: Node, layer: Module, *, partial: bool = False) -> Node:
    """Apply rotary embeddings. `partial` allows a `partial_rotary_factor` below 1."""
    return ops.Rope(x, frequencies.table(layer.config, partial=partial), layer.config.head_size)


def attention(
    q: Node,
    k: Node,
    v: Node,
    layer: Module,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Weight | None = None,
    sees_whole_images: bool = False,
) -> Node:
    """Append the keys and values to the KV cache, and attend over it: [tokens, heads * head size]."""
    head_size = layer.config.head_size
    kv = ops.CacheWrite(k, v, head_size)
    return ops.Attention(q, kv, scale or 1 / sqrt(head_size), window, sinks, sees_whole_images)


def activation(config: Config) -> Activation:
    key = "hidden_activation" if "hidden_activation" in config.values else "hidden_act"
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS)]


def fused_glu(x: Node, gate_up: Module, width: int) -> Node:
    """Apply the first half of a gated MLP whose gate and up matrices are stored as one."""
    both = gate_up.weight(2 * width, x.width)
    gate, up = (ops.Linear(x, Projection(half)) for half in (both[:width], both[width:]))
    return ops.Glu(gate, up, activation(gate_up.config))


def glu(x: Node, module: Module, width: int, *, bias: bool = False) -> Node:
    gate, up = (linear(x, module[name], width, bias=bias) for name in ("gate_proj", "up_proj"))
    return ops.Glu(gate, up, activation(module.config))


def mlp(x: Node, module: Module, width: int | None = None, *, bias: bool = False) -> Node:
    """Apply a gated MLP, such as SwiGLU."""
    hidden = glu(x, module, width or module.config.count("intermediate_size"), bias=bias)
    return linear(hidden, module["down_proj"], x.width, bias=bias)
