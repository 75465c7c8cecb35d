"""The pre-norm decoder that every supported family is a case of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from baton_engine.config import Dimensions, Fields
from baton_kernels.ops import Attention, FeedForward, Mixture, Norm, Ops, T, Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    attention: Attention
    out: Weight
    mlp_norm: Norm
    mlp: FeedForward | Mixture
    qkv_bias: Weight | None = None
    out_bias: Weight | None = None


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: tuple[Layer, ...]
    norm: Norm
    head: Weight

    def __call__(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)  # [tokens, hidden]
        for layer in self.layers:
            qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm, bias=layer.qkv_bias)
            attended = ops.attention(qkv, layer.attention)  # [tokens, heads * head size]
            x = ops.linear(attended, layer.out, bias=layer.out_bias, residual=x)
            if isinstance(layer.mlp, Mixture):
                x = ops.experts(x, layer.mlp, norm=layer.mlp_norm)
            else:
                hidden = ops.gated_linear(x, layer.mlp.gate, layer.mlp.up, norm=layer.mlp_norm)
                x = ops.linear(hidden, layer.mlp.down, residual=x)
        return ops.logits(x, self.head, norm=self.norm)  # [outputs, vocabulary]


class WeightSource(Protocol):
    def __call__(self, name: str, /, *shape: int) -> Weight: ...


@dataclass(frozen=True)
class Parts:
    """What a family builds one layer from."""

    config: Fields
    size: Dimensions
    index: int
    source: WeightSource

    def weight(self, name: str, *shape: int) -> Weight:
        return self.source(f"model.layers.{self.index}.{name}", *shape)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weight(f"{name}.weight", width), self.size.norm_eps)


@dataclass(frozen=True)
class Family:
    layer: Callable[[Parts], Layer]
    defaults: Mapping[str, Any]  # what transformers assumes for keys that a config leaves out

    def build(self, config: Fields, size: Dimensions, source: WeightSource) -> Decoder:
        embedding = source("model.embed_tokens.weight", size.vocabulary, size.hidden)
        return Decoder(
            embedding=embedding,
            layers=tuple(self.layer(Parts(config, size, index, source)) for index in range(size.layers)),
            norm=Norm(source("model.norm.weight", size.hidden), size.norm_eps),
            head=embedding
            if config.get("tie_word_embeddings")
            else source("lm_head.weight", *embedding.shape),
        )
