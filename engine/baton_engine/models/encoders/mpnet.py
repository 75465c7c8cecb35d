"""MPNet: RoBERTa without token types, and with T5's relative position bias, which all layers share."""

from baton_engine.models.blocks import linear
from baton_engine.models.encoders import bert, roberta
from baton_engine.models.encoders.blocks import multi_head_attention
from baton_engine.models.module import Module
from baton_kernels.ops import Node
from baton_kernels.weights import Weight, join

_REACH = 91  # from this distance on, every key is in the last bucket


def _bucket(distance: int) -> int:
    """Each direction has 16 buckets: one for each distance below 8, and then two for each doubling."""
    size = abs(distance)
    return (size if size < 8 else 7 + (size * size // 64).bit_length()) + 16 * (distance > 0)


def _distance_bias(table: Module) -> Weight:
    by_bucket = table.weight(table.config.choice("relative_attention_num_buckets", [32]), table.config.heads)
    buckets = map(_bucket, range(-_REACH, _REACH + 1))
    return join(*(by_bucket[at : at + 1] for at in buckets)).transposed().encoded("float32")


def encode(model: Module) -> Node:
    bias = _distance_bias(model["encoder.relative_attention_bias"])
    x = bert.norm(bert.embed_words_and_positions(model["embeddings"]), model["embeddings"])
    for layer in model.layers("encoder.layer"):
        heads = layer["attention.attn"]
        attended = multi_head_attention(x, heads["q"], heads["k"], heads["v"], distance_bias=bias)
        x = bert.norm(x + linear(attended, heads["o"], x.width, bias=True), layer["attention"])
        x = bert.feed_forward(x, layer)
    return x


def classify(model: Module) -> Node:
    return roberta.score_first_token(encode(model), model)
