"""The blocks that families share. A value is one row for each token: [tokens, width]."""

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


def logits(
    x: Node, model: Module, *, shift: float = 0.0, norm: str = "norm", table: str = "embed_tokens"
) -> Node:
    """The final norm and the head: [outputs, vocabulary]."""
    head, tied = _embedding(model, table), model.config.flag("tie_word_embeddings")
    if not tied or "lm_head.weight" in model:  # as in transformers, a stored head wins over the tie
        stored = model["lm_head"].weight(*head.shape)
        head = head if tied and describe(stored) == describe(head) else stored
    return ops.Linear(rms_norm(ops.Outputs(x), model["model"][norm], shift=shift), Projection(head))


def rms_norm(x: Node, module: Module, width: int | None = None, *, shift: float = 0.0) -> Node:
    """Of each `width` values, or of the whole row. `shift` is added to the stored weights."""
    weight = module.weight(width or x.width)
    return ops.Norm(x, ops.RMSNorm(weight + shift if shift else weight, module.config.number("rms_norm_eps")))


def projection(module: Module, outputs: int, inputs: int, *, bias: bool = False) -> Projection:
    return Projection(module.weight(outputs, inputs), module.tensor("bias", outputs) if bias else None)


def linear(x: Node, module: Module, outputs: int, *, bias: bool = False) -> Node:
    return ops.Linear(x, projection(module, outputs, x.width, bias=bias))


def split(x: Node, *widths: int) -> list[Node]:
    return [ops.Slice(x, end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]


def qkv_widths(config: Config) -> dict[str, int]:
    keys = config.kv_heads * config.head_size
    return {"q": config.heads * config.head_size, "k": keys, "v": keys}


def _joined(parts: Sequence[Projection]) -> Projection:
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(join(*(part.weight for part in parts)), join(*biases) if biases else None)


def of_heads(whole: Projection, heads: int, *runs: slice) -> Projection:
    """These runs of each head's rows."""
    size = len(whole.weight) // heads
    starts = range(0, len(whole.weight), size)
    return _joined([whole[start : start + size][run] for start in starts for run in runs])


def project(x: Node, *projections: Projection) -> list[Node]:
    """In one matmul, as far as their encodings are the same."""
    values = []
    for _, run in groupby(projections, lambda part: part.weight.encoding):
        parts = list(run)
        values += split(ops.Linear(x, _joined(parts)), *(len(part.weight) for part in parts))
    return values


def project_qkv(x: Node, module: Module, *, bias: bool = False, only: str = "qkv") -> list[Node]:
    widths = qkv_widths(module.config)
    return project(
        x, *(projection(module[f"{name}_proj"], widths[name], x.width, bias=bias) for name in only)
    )


def rope(x: Node, layer: Module, *, partial: bool = False) -> Node:
    """With `partial`, the config may leave the end of each head unturned."""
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
) -> Node:
    """Adds the keys and values to the cache, and attends to it: [tokens, heads * head size]."""
    head_size = layer.config.head_size
    return ops.Attention(q, ops.CacheWrite(k, v, head_size), scale or 1 / sqrt(head_size), window, sinks)


def activation(config: Config) -> Activation:
    key = "hidden_activation" if "hidden_activation" in config.values else "hidden_act"
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS)]


def mlp(x: Node, module: Module, width: int | None = None, *, bias: bool = False) -> Node:
    """Gated, such as SwiGLU."""
    width = width or module.config.count("intermediate_size")
    gate, up = (linear(x, module[name], width, bias=bias) for name in ("gate_proj", "up_proj"))
    return linear(ops.Glu(gate, up, activation(module.config)), module["down_proj"], x.width, bias=bias)
