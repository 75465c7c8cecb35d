"""BERT: learned positions and token types, and a LayerNorm after each residual sum."""

from baton_engine.models.blocks import layer_norm, linear
from baton_engine.models.encoders import blocks
from baton_engine.models.encoders.blocks import head_linear, lookup, multi_head_attention, tanh
from baton_engine.models.module import Module
from baton_kernels.ops import Activate, Node, Pool


def norm(x: Node, module: Module) -> Node:
    return layer_norm(x, module["LayerNorm"], module.config.number("layer_norm_eps"))


def embed_words_and_positions(embeddings: Module) -> Node:
    words = lookup(embeddings["word_embeddings"], "vocab_size", blocks.TOKENS)
    return words + lookup(embeddings["position_embeddings"], "max_position_embeddings", blocks.POSITIONS)


def feed_forward(x: Node, layer: Module) -> Node:
    hidden = linear(x, layer["intermediate.dense"], layer.config.count("intermediate_size"), bias=True)
    hidden = Activate(hidden, blocks.activation(layer.config, "hidden_act"))
    return norm(x + linear(hidden, layer["output.dense"], x.width, bias=True), layer["output"])


def encode(model: Module) -> Node:
    model.config.choice("position_embedding_type", ["absolute"])
    model.config.choice("is_decoder", [False])
    embeddings = model["embeddings"]
    types = lookup(embeddings["token_type_embeddings"], "type_vocab_size", blocks.TOKEN_TYPES)
    x = norm(embed_words_and_positions(embeddings) + types, embeddings)
    for layer in model.layers("encoder.layer"):
        heads, output = layer["attention.self"], layer["attention.output"]
        attended = multi_head_attention(x, heads["query"], heads["key"], heads["value"])
        x = norm(x + linear(attended, output["dense"], x.width, bias=True), output)
        x = feed_forward(x, layer)
    return x


def score_first_token(x: Node, dense: Module, output: Module) -> Node:
    return head_linear(tanh(head_linear(Pool(x, "first"), dense, x.width)), output, 1)


def classify(model: Module) -> Node:
    return score_first_token(encode(model), model["pooler.dense"], model["classifier"])
