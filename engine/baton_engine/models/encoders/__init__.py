"""The supported text encoders. A family's `encode` gives each token's state, and its `classify` one score."""

from collections.abc import Callable
from types import MappingProxyType
from typing import NamedTuple

from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.pipeline import Classifier, Pipeline, Pooling, TokenLogits
from baton_engine.checkpoint.weights import Tensors
from baton_engine.models.encoders import bert, decoders, modernbert, mpnet, pooling, roberta
from baton_engine.models.module import Module
from baton_kernels.graph import Graph
from baton_kernels.ops import Node


class EncoderFamily(NamedTuple):
    encode: Callable[[Module], Node]
    classify: Callable[[Module], Node]
    prefix: str = ""  # of the transformer's tensors, in a checkpoint that has a head
    heads: tuple[str, ...] = ()  # the modules that an embedder leaves unused, such as a masked-word head
    # RoBERTa's padding token has its own id as its position, and the other tokens count on from there.
    padding_position: Callable[[Config], int | None] = lambda _: None


_ROBERTA_HEADS = "pooler", "lm_head", "classifier"
_ROBERTA = EncoderFamily(
    roberta.encode, roberta.classify, "roberta.", _ROBERTA_HEADS, roberta.padding_position
)

# These two map a config's `model_type` to its family. The decoders generate text too.
ENCODER_ONLY = MappingProxyType(
    {
        "bert": EncoderFamily(bert.encode, bert.classify, "bert.", ("pooler", "cls", "classifier")),
        "modernbert": EncoderFamily(
            modernbert.encode, modernbert.classify, "model.", ("head", "decoder", "classifier")
        ),
        "mpnet": EncoderFamily(mpnet.encode, mpnet.classify, "mpnet.", _ROBERTA_HEADS, lambda _: 1),
        "roberta": _ROBERTA,
        "xlm-roberta": _ROBERTA,
    }
)
DECODERS = MappingProxyType(
    dict.fromkeys(
        ("gemma3_text", "llama", "mistral", "qwen2", "qwen3"),
        EncoderFamily(decoders.encode, decoders.classify, heads=("lm_head",)),
    )
)
FAMILIES = MappingProxyType(ENCODER_ONLY | DECODERS)


def trace(config: Config, tensors: Tensors, pipeline: Pipeline) -> Graph:
    """Trace a graph that ends in one row for each sequence."""
    model, family = Module(config, tensors), FAMILIES[config.get("model_type")]
    match pipeline.head:
        case Pooling() as head:
            x = pooling.pool(family.encode(model), head)
            for name in family.heads:
                model[name].ignore()
        case Classifier():
            x = family.classify(model)
        case TokenLogits() as tokens:
            x = decoders.token_logits(model, tokens)
    for layer in pipeline.layers:
        x = pooling.apply_layer(x, layer, model)
    return Graph({"embeddings": x})
