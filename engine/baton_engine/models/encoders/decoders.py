"""Language models as encoders, such as Qwen3-Embedding and EmbeddingGemma.

The family's own graph is rewritten: attention reads the step's keys and values, and there is no KV cache.
"""

from collections.abc import Callable
from dataclasses import replace

from baton_config.settings import StartupError
from baton_engine import models
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.pipeline import Pooling, TokenLogits
from baton_engine.models.encoders import pooling
from baton_engine.models.encoders.blocks import head_linear
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.ops import Node
from baton_kernels.weights import join


def is_causal(config: Config) -> bool:
    return config.choice("is_causal", [True, False]) and not config.flag("use_bidirectional_attention")


def _without_cache(model: Module, select_rows: Callable[[Node], Node]) -> Graph:
    """Trace the language model. `select_rows` chooses the rows that reach its final norm and its head."""
    causal, halves_window = is_causal(model.config), model.config.flag("use_bidirectional_attention")

    def window(size: int | None) -> int | None:
        """Gemma divides its window between the two sides, and others give each side the whole of it."""
        return size if causal or size is None else (size // 2 if halves_window else size) + 1

    def rewrite(_: Node, node: Node) -> Node:
        match node:
            case ops.Attention(q, kv, scale, size):
                return ops.SelfAttention(q, kv.k, kv.v, kv.head_size, scale, causal, window(size))
            case ops.Outputs(x):
                return select_rows(x)
        return node

    decoder = model.with_config(use_bidirectional_attention=False)
    graph = models.trace(decoder.config, decoder.tensors).rewritten(rewrite)
    if any(len(table.rotations) > 1 for table in graph.rope_tables):
        raise StartupError("Baton cannot embed or score with a model whose rope type is longrope.")
    return graph


def _lm_head(graph: Graph) -> ops.Linear:
    return next(node for node in reversed(graph.nodes) if isinstance(node, ops.Linear))


def encode(model: Module) -> Node:
    # Tying lets a checkpoint that was saved without its LM head be traced.
    return _lm_head(_without_cache(model.with_config(tie_word_embeddings=True), lambda x: x)).x


def classifier_mode(config: Config) -> str:
    """Return the pooling mode of the classification head, which skips padding at a sequence's end."""
    return "lasttoken" if config.get("pad_token_id") is None else pooling.LAST_UNPADDED


def classify(model: Module) -> Node:
    pooled = pooling.pool(encode(model), Pooling((classifier_mode(model.config),)))
    return head_linear(pooled, model["score"], 1, bias=False)


def token_logits(model: Module, tokens: TokenLogits) -> Node:
    """Compute the last token's logits for only the one or two tokens that make the score."""
    ids = [tokens.true_token] + [tokens.false_token] * (tokens.false_token is not None)
    if not all(isinstance(token, int) and 0 <= token < model.config.vocabulary for token in ids):
        raise StartupError(f"The tokens that make the model's score, {ids}, are not in its vocabulary.")
    graph = _without_cache(model, lambda x: ops.Pool(x, "last"))
    head = _lm_head(graph)
    rows = ops.Projection(join(*(head.projection.weight[at:][:1] for at in ids)).encoded("float32"))
    logits = graph.rewritten(lambda old, new: replace(head, projection=rows) if old is head else new).logits
    return logits if len(ids) == 1 else ops.Slice(logits, 0, 1) + ops.Slice(logits, 1, 2) * -1.0
