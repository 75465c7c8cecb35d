"""`/tokenize` and `/detokenize` for an embedder or a reranker, by which a client can size its chunks."""

from typing import Any

from baton_gateway.api.prompts import check_text_length
from baton_gateway.api.tokenization import DetokenizeBody, TokenizeBody
from baton_gateway.errors import invalid
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.pooling.model import PoolingModel
from baton_gateway.pooling.text import TokenizeOptions


def tokenize(body: TokenizeBody, model: PoolingModel, capacity: Capacity | None) -> dict[str, Any]:
    """Return the tokens that `/v1/embeddings` makes of a text."""
    if body.prompt is None or body.messages is not None:
        raise invalid("prompt", f"{model.name} reads no chats. Give prompt, and not messages.")
    check_text_length(body.prompt, "prompt")
    tokenizer = model.tokenizer
    options = TokenizeOptions(
        tokenizer.template, body.add_special_tokens is not False, tokenizer.prompt(None)
    )
    tokens = tokenizer.encode([body.prompt], options, None)[0].tokens
    return {"count": len(tokens), "max_model_len": capacity and capacity.context_limit, "tokens": tokens}


def detokenize(body: DetokenizeBody, model: PoolingModel, capacity: Capacity | None) -> dict[str, Any]:
    return {"prompt": model.tokenizer.decode(body.tokens)}
