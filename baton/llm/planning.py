"""Turns the arguments of one call into checked, tokenized prompts, before the engine hears of any of them.

The prompts of a call that have equal `SamplingParams` and one adapter form one request, like a list of
prompts sent to the server. So they share a seed, and equal prompts among them still get different samples.
"""

import json
import operator
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from baton.llm.images import CallImages
from baton.llm.validation import read_body, read_tokenization, sampling_body
from baton.sampling_params import SamplingParams
from baton_engine.adapters.adapter import Adapter
from baton_gateway.api.conversation import Conversation
from baton_gateway.api.fingerprints import date_of, with_date, without_date
from baton_gateway.api.openai.chat import ChatBody
from baton_gateway.api.openai.chat_tools import as_tools
from baton_gateway.api.openai.completions import CompletionBody
from baton_gateway.api.prompts import empty_prompt_error, locate_images
from baton_gateway.api.sampling import NO_SEED, RequestContext, plan_generation
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import ReplyShape, build_grammar
from baton_wire.cache_key import CacheKey
from baton_wire.images import PromptImage
from baton_wire.messages import Sampling

_TENANT = json.dumps([None])  # that of a server without API keys, so that the two can share a KV disk


@dataclass(eq=False, slots=True)
class PlannedRequest:
    """What the prompts with equal `SamplingParams` and one adapter have in common."""

    context: RequestContext
    body: CompletionBody  # always has a seed
    n: int
    detokenize: bool
    adapter: Adapter | None
    fingerprint: str  # which covers the adapter

    def encode(
        self, text: str, pictures: Sequence[Picture], param: str, add_special_tokens: bool
    ) -> list[int]:
        context = msgspec.structs.replace(self.context, pictures=pictures)
        return context.encode_prompt(text, self.body, param, add_special_tokens)


@dataclass(slots=True)
class PlannedPrompt:
    request: PlannedRequest
    text: str | None
    tokens: list[int]
    ordinal: int  # how many equal prompts come before it in its request
    max_tokens: int
    sampling: Sampling
    sampling_id: str  # the worker takes the prompts that share it for one request, with one compiled grammar
    cache_key: CacheKey
    starts_text: bool  # the output is a new message, and does not go on from given text
    fingerprint: str  # with the date, if the chat template printed it
    images: tuple[PromptImage, ...]


class CallPlanner:
    def __init__(
        self,
        model: ServedModel,
        capacity: Capacity,
        engine_fingerprint: str,
        draw_seed: Callable[[], int],
        tokenization: Mapping[str, Any] | None,
    ) -> None:
        self._model = model
        self._capacity = capacity
        self._engine_fingerprint = engine_fingerprint
        self._draw_seed = draw_seed
        self._tokenization = read_tokenization(tokenization)
        self._today = model.template.now()
        self._requests: dict[bytes, PlannedRequest] = {}  # by their settings
        self._grammars: dict[bytes, str | None] = {}  # by their `structured_outputs`
        self._samplings: dict[tuple[PlannedRequest, str | None], tuple[Sampling, str]] = {}  # with its id
        self._num_seen: Counter[tuple[PlannedRequest, bytes, tuple[PromptImage, ...]]] = Counter()
        self._images = CallImages(model)

    def request(self, params: SamplingParams, adapter: Adapter | None) -> PlannedRequest:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"Expected SamplingParams, but got {type(params).__name__}.")
        body = sampling_body(params, **self._tokenization)
        model = replace(self._model, adapter=adapter.digest) if adapter else self._model
        fingerprint = model.system_fingerprint(self._engine_fingerprint)
        if without_date(body.system_fingerprint) not in (None, fingerprint):
            raise ValueError(
                f"system_fingerprint is {body.system_fingerprint}, but this LLM gives {fingerprint}"
                f"{' with that adapter' if adapter else ''}."
            )
        n, detokenize = int(params.n), bool(params.detokenize)
        if (key := msgspec.json.encode([body, n, detokenize, fingerprint])) not in self._requests:
            if body.seed in NO_SEED:
                body.seed = self._draw_seed()
            context = RequestContext("", _TENANT, self._model, self._capacity, None)
            self._requests[key] = PlannedRequest(context, body, n, detokenize, adapter, fingerprint)
        return self._requests[key]

    def completion(self, prompt: Any, request: PlannedRequest) -> PlannedPrompt:
        fields, body = prompt_fields(prompt, "multi_modal_data"), request.body
        text, pictures = fields.get("prompt"), self._images.of_prompt(fields.get("multi_modal_data", {}))
        if "prompt_token_ids" in fields:
            tokens = self._images.in_tokens(read_token_ids(fields["prompt_token_ids"]), pictures)
        else:
            written = self._images.in_text(fields["prompt"], pictures)
            tokens = request.encode(written, pictures, "prompt", body.add_special_tokens)
        if (key := msgspec.json.encode(body.structured_outputs)) not in self._grammars:
            shape = ReplyShape(constraint=body.constraint(None))
            self._grammars[key] = build_grammar(shape, self._model.tokenizer) if shape.constraint else None
        salt = fields.get("cache_salt", "")
        return self._plan(request, text, tokens, pictures, self._grammars[key], "prompt", salt)

    def chat(self, fields: Mapping[str, Any], request: PlannedRequest) -> PlannedPrompt:
        """Plan one conversation. `fields` are its messages and the other arguments of `LLM.chat`."""
        model = self._model
        chat = read_body(ChatBody, {**fields, "messages": self._images.as_json(fields["messages"])})
        # Calls are not parsed here, so a format that Baton does not know matters only to a strict tool.
        can_call = model.settings.enable_auto_tool_choice and model.tool_format
        tools = as_tools(chat.tools)
        conversation = Conversation(
            messages=chat.messages,
            pictures=self._images.of_chat(chat),
            tools=tools,
            variables=chat.chat_template_kwargs,
            tool_choice="auto" if can_call or any(tool.function.strict for tool in tools) else "none",
            constraint=request.body.constraint(None),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        if conversation.depends_on_date(model):
            conversation = replace(conversation, date=date_of(request.body.system_fingerprint) or self._today)
        turn = conversation.next_turn(model)
        add_special_tokens = bool(self._tokenization.get("add_special_tokens"))
        tokens = request.encode(turn.text, turn.pictures, "messages", add_special_tokens)
        planned = self._plan(request, turn.text, tokens, turn.pictures, turn.grammar, "messages")
        planned.starts_text = not turn.is_continuation
        planned.fingerprint = with_date(request.fingerprint, conversation.date)
        return planned

    def _plan(
        self,
        request: PlannedRequest,
        text: str | None,
        tokens: list[int],
        pictures: Sequence[Picture],
        grammar: str | None,
        param: str,
        cache_salt: str = "",
    ) -> PlannedPrompt:
        body, context = request.body, request.context
        if shared := self._samplings.get((request, grammar)):
            # Only the first prompt's `Sampling` is kept, so long lists of tokens are read just once.
            body = msgspec.structs.replace(body, logit_bias={}, bad_words=(), allowed_token_ids=None)
        generation = plan_generation(
            msgspec.structs.replace(body, cache_salt=cache_salt),
            context,
            [tokens],
            prompt_param=param,
            logprobs=context.num_top_logprobs(body.logprobs, "logprobs"),
            prompt_logprobs=body.num_prompt_logprobs(context),
            grammar=grammar,
            images=locate_images(pictures, tokens, self._model.vision, param),
        )
        if not shared:
            shared = self._samplings[request, grammar] = generation.sampling, secrets.token_hex(12)
        (group,) = generation.groups
        key = request, array("i", group.prompt).tobytes(), generation.images
        ordinal = self._num_seen[key]
        self._num_seen[key] += 1
        return PlannedPrompt(
            request,
            text,
            group.prompt,
            ordinal,
            group.max_tokens,
            *shared,
            generation.cache_key,
            starts_text=False,
            fingerprint=request.fingerprint,
            images=generation.images,
        )


def prompt_fields(prompt: Any, *more_keys: str) -> dict[str, Any]:
    """Return any form of a prompt as a `TextPrompt` or a `TokensPrompt`."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str | bytes) else "prompt_token_ids": prompt}
    fields = {name: value for name, value in prompt.items() if value is not None}
    if unknown := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt", *more_keys}:
        raise ValueError(f"Baton does not support {min(map(str, unknown))} in a prompt. Leave it out.")
    if not fields.keys() & {"prompt", "prompt_token_ids"}:
        raise ValueError("A prompt is a text, or a dict with prompt or prompt_token_ids.")
    for name in ("prompt", "cache_salt"):
        if not isinstance(value := fields.get(name, ""), str):
            raise ValueError(f"{name} must be a str, but it is of type {type(value).__name__}.")
        value.encode()  # a lone surrogate raises a ValueError here, and something less clear in the tokenizer
    return fields


def read_token_ids(given: Any) -> list[int]:
    try:
        tokens = list(map(operator.index, given))
    except TypeError:
        raise ValueError("A prompt is a text, or prompt_token_ids as a flat list of integers.") from None
    if not tokens:
        raise empty_prompt_error("prompt_token_ids")
    return tokens
