"""The `/tokenize` and `/detokenize` routes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from baton_gateway.api.body import Body
from baton_gateway.api.content import Media
from baton_gateway.api.conversation import Conversation, Effort
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.messages import Messages, for_template
from baton_gateway.api.openai.chat_tools import ChatTools, as_tools
from baton_gateway.api.prompts import check_text_length, check_token_ids
from baton_gateway.errors import invalid
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel


class TokenizeBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {"chat_template": (), "return_token_strs": (False,)}

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # defaults to true for a prompt, and to false for messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    tools: ChatTools = msgspec.field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def find_images(self, images: ImageCollector) -> None:
        for_template(self.messages or [], "messages", Media(images))


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(
    body: TokenizeBody, model: ServedModel, capacity: Capacity | None, pictures: Sequence[Picture]
) -> dict[str, Any]:
    if body.messages is not None and body.prompt is None:
        text = Conversation(
            messages=body.messages,
            pictures=pictures,
            tools=as_tools(body.tools),
            variables=body.chat_template_kwargs,
            effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        ).render(model)
    elif body.prompt is not None and body.messages is None:
        text = body.prompt
    else:
        raise invalid("prompt", "Give either prompt or messages.")
    check_text_length(text, "prompt" if body.messages is None else "messages")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = model.tokenizer.encode(text, add_special_tokens=special)
    max_model_len = capacity.context_limit if capacity else None
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens}


def detokenize(
    body: DetokenizeBody, model: ServedModel, capacity: Capacity | None, pictures: Sequence[Picture]
) -> dict[str, Any]:
    check_token_ids(body.tokens, max(model.tokenizer.size, capacity.vocab_size if capacity else 0), "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}
