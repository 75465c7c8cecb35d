"""The request fields that all generation routes share, and their conversion to a `Generation`."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway import limits
from baton_gateway.api.body import Body
from baton_gateway.api.foreign_fields import UNSUPPORTED, NeutralValues, aliases
from baton_gateway.api.formats import (
    Alternatives,
    GrammarSource,
    ResponseFormat,
    StructuredOutputs,
    grammar_constraint,
)
from baton_gateway.api.prompts import check_token_ids, encode_prompt, fit_output
from baton_gateway.api.token_filters import allowed_mask, bad_word_tokens, logit_bias
from baton_gateway.errors import ApiError, invalid
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.fleet.generation import Generation
from baton_gateway.generation_config import Penalty, Probability, RepetitionPenalty, Temperature, TopK
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import OutputConstraint
from baton_wire.cache_key import CacheKey
from baton_wire.images import PromptImage
from baton_wire.messages import Sampling
from baton_wire.metadata import digest
from baton_wire.scheduling import SchedulingClass

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
MaxTokens = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 means to the context's end
TopLogprobs = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 means the whole vocabulary
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)]
BadWord = Annotated[str, Meta(max_length=limits.MAX_BAD_WORD_LENGTH, pattern=r"\S")]

NO_SEED = (None, -1)

_GREEDY_BELOW = 1e-5  # a smaller temperature or top_p means greedy, and would overflow the sampler


def output_limit_of(max_tokens: int | None, param: str) -> int | None:
    if max_tokens == 0:
        raise invalid(param, f"{param} must be at least 1, or -1 for as many as fit.")
    return None if max_tokens == -1 else max_tokens


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = UNSUPPORTED
    ALIASES: ClassVar[Mapping[str, str]] = aliases("max_tokens")
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {
            "metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
            "request_id", "safety_identifier", "service_tier", "user",
        }
    )  # fmt: skip

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    seed: int | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = msgspec.field(default_factory=dict)
    bad_words: Annotated[tuple[BadWord, ...], Meta(max_length=limits.MAX_BAD_WORDS)] = ()
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    min_tokens: Count = 0
    stop: Stop | Stops = msgspec.field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = msgspec.field(
        default_factory=list
    )
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)] = ""
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    system_fingerprint: Annotated[str, Meta(max_length=256)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    grammar: GrammarSource = ""  # `grammar` and `json_schema` are llama.cpp's fields
    json_schema: dict[str, Any] | None = None
    guided_json: GrammarSource | dict[str, Any] | None = None  # vLLM's earlier names for `structured_outputs`
    guided_regex: GrammarSource | None = None
    guided_choice: Alternatives | None = None
    guided_grammar: GrammarSource | None = None

    @property
    def output_limit(self) -> int | None:
        """The most tokens to generate for each choice, or None for as many as the context holds."""
        raise NotImplementedError

    @property
    def _guided(self) -> StructuredOutputs:
        return StructuredOutputs(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )

    @property
    def needs_grammar(self) -> bool:
        """Whether preparing the request may compile a grammar, which is too slow for the event loop."""
        has_structured_outputs = not (self.structured_outputs == self._guided == StructuredOutputs())
        return has_structured_outputs or bool(self.grammar) or self.json_schema is not None

    def constraint(self, from_route: OutputConstraint | None) -> OutputConstraint | None:
        """Return the request's only output constraint. `from_route` comes from the route's own field."""
        grammar = grammar_constraint("grammar", self.grammar) if self.grammar else None
        schema = None if self.json_schema is None else OutputConstraint("json_schema", self.json_schema, True)
        structured = (
            *self.structured_outputs.constraints("structured_outputs."),
            *self._guided.constraints("guided_"),
        )
        given = list(filter(None, (from_route, *structured, schema, grammar)))
        if len(given) > 1:
            raise invalid(given[1].param, f"Give either {given[0].param} or {given[1].param}.")
        if given:
            self.refuse_min_tokens(given[0].param)
        return given[0] if given else None

    def refusal(self, error: ApiError, request_id: str, model: str) -> ApiError:
        """Return `error`, which was found before generation, in the form that this API's clients expect."""
        return error

    def refuse_min_tokens(self, param: str) -> None:
        if self.min_tokens:
            raise invalid(
                "min_tokens", f"min_tokens cannot be combined with {param}, which decides where a reply ends."
            )

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class ChoicesBody(SamplingBody, kw_only=True):
    """The fields that the chat and completions routes share."""

    prompt_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or bool(self.response_format and self.response_format.type != "text")

    def format_constraint(self) -> OutputConstraint | None:
        return self.constraint(self.response_format.constraint() if self.response_format else None)

    def num_prompt_logprobs(self, context: "RequestContext") -> int | None:
        if self.prompt_logprobs is not None and self.stream:
            raise invalid("prompt_logprobs", "prompt_logprobs cannot be streamed. Leave out one of the two.")
        return context.num_top_logprobs(self.prompt_logprobs, "prompt_logprobs")


class RequestContext(msgspec.Struct, frozen=True):
    """What a route needs, besides the body, to prepare a request."""

    request_id: str
    tenant: str
    model: ServedModel
    capacity: Capacity
    pinned_fingerprint: str | None  # if set, only workers with this fingerprint may serve the request
    pictures: Sequence[Picture] = ()

    def encode_prompt(self, text: str, body: SamplingBody, param: str, add_special_tokens: bool) -> list[int]:
        capacity = self.capacity if body.truncate_prompt_tokens is None else None
        return encode_prompt(
            text,
            self.model.tokenizer,
            capacity,
            param,
            add_special_tokens=add_special_tokens,
            has_images=bool(self.pictures),
        )

    def num_top_logprobs(self, requested: int | None, param: str) -> int | None:
        """Check a number of alternatives against `--max-logprobs`. In both, -1 means the vocabulary."""
        vocab_size, allowed = self.capacity.vocab_size, self.model.settings.max_logprobs
        limit = vocab_size if allowed == -1 else min(allowed, vocab_size)
        count = vocab_size if requested == -1 else requested
        if count is not None and count > limit:
            message = f"{param} is {requested:,}, but at most {limit:,} are allowed. See --max-logprobs."
            raise invalid(param, message)
        return count


def _truncate(prompt: list[int], body: SamplingBody, room: int) -> list[int]:
    if body.truncate_prompt_tokens is None:
        return prompt
    if body.truncate_prompt_tokens == 0:
        raise invalid(
            "truncate_prompt_tokens", "truncate_prompt_tokens must be at least 1, or -1 for what fits."
        )
    length = room if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if length < 1:
        message = "truncate_prompt_tokens is -1, but max_tokens leaves the prompt no room. Lower max_tokens."
        raise invalid("truncate_prompt_tokens", message)
    return prompt[-length:] if body.truncation_side == "left" else prompt[:length]


def _seed(seed: int | None) -> int:
    if seed is None or seed in NO_SEED:
        return secrets.randbits(53)  # JavaScript can read 53 bits from the response without rounding
    if not -(2**63) <= seed < 2**64:
        raise invalid("seed", "seed must fit in 64 bits.")
    return seed % 2**64


def _sampling(
    body: SamplingBody,
    context: RequestContext,
    logprobs: int | None,
    prompt_logprobs: int,
    grammar: str | None,
) -> Sampling:
    def setting(name: str) -> Any:
        value = getattr(body, name)
        return getattr(context.model.defaults, name) if value is None else value

    vocab_size = context.capacity.vocab_size
    check_token_ids(body.stop_token_ids, vocab_size, "stop_token_ids")
    # Only EOS can follow a completed grammar, so `ignore_eos` does not apply to one.
    eos = () if body.ignore_eos and not grammar else context.model.eos_tokens
    stop_tokens = {*body.stop_token_ids, *(token for token in eos if 0 <= token < vocab_size)}
    bad_words = bad_word_tokens(body.bad_words, context.model.tokenizer, vocab_size)
    masked = {*context.model.defaults.masked_tokens, *(word[0] for word in bad_words if len(word) == 1)}
    if grammar and body.allowed_token_ids:
        message = "allowed_token_ids cannot be combined with structured output, or tools that need a grammar."
        raise invalid("allowed_token_ids", message)
    greedy = setting("temperature") < _GREEDY_BELOW or setting("top_p") < _GREEDY_BELOW
    return Sampling(
        seed=_seed(body.seed),
        temperature=0.0 if greedy else setting("temperature"),
        top_p=1.0 if greedy else setting("top_p"),
        top_k=setting("top_k") if 0 < setting("top_k") < vocab_size else 0,
        min_p=setting("min_p"),
        repetition_penalty=setting("repetition_penalty"),
        presence_penalty=setting("presence_penalty"),
        frequency_penalty=setting("frequency_penalty"),
        logit_bias=logit_bias(body.logit_bias, masked, vocab_size),
        bad_words=tuple(word for word in bad_words if len(word) > 1),
        allowed=allowed_mask(body.allowed_token_ids, masked, vocab_size),
        min_tokens=body.min_tokens,
        stop_tokens=tuple(sorted(stop_tokens)),
        logprobs=logprobs,
        grammar=grammar,
        prompt_logprobs=prompt_logprobs,
        logprobs_mode=context.model.settings.logprobs_mode,
    )


def plan_generation(
    body: SamplingBody,
    context: RequestContext,
    prompts: list[list[int]],
    prompt_param: str,
    grammar: str | None,
    logprobs: int | None,
    prompt_logprobs: int | None,
    images: tuple[PromptImage, ...] = (),
) -> Generation:
    """Truncate and check the prompts, and fill in the model's sampling defaults."""
    capacity, limit = context.capacity, body.output_limit
    room = capacity.context_limit - (1 if limit is None else limit)
    whole_length = len(prompts[0])
    prompts = [_truncate(prompt, body, room) for prompt in prompts]
    if images and len(prompts[0]) < whole_length:
        message = "A prompt with images cannot be truncated. Leave earlier images out."
        raise invalid("truncate_prompt_tokens", message)
    lengths = [fit_output(limit, len(prompt), capacity, prompt_param) for prompt in prompts]
    for prompt in prompts:
        check_token_ids(prompt, capacity.vocab_size, prompt_param)
    if body.min_tokens > min(lengths):
        raise invalid(
            "min_tokens", f"min_tokens is {body.min_tokens:,}, but at most {min(lengths):,} can be generated."
        )
    scores = 0 if prompt_logprobs is None else sum(map(len, prompts)) * body.n * (prompt_logprobs + 1)
    if scores > limits.MAX_PROMPT_SCORES:
        raise invalid(
            prompt_param,
            f"The response would hold {scores:,} log-probabilities of prompt tokens, but the limit is "
            f"{limits.MAX_PROMPT_SCORES:,}. Ask for fewer prompts, choices or alternatives at a time.",
        )
    return Generation(
        context.request_id,
        prompts,
        lengths,
        _sampling(body, context, logprobs, prompt_logprobs or 0, grammar),
        n=body.n,
        cache_key=CacheKey(digest([context.tenant, body.cache_salt]), context.model.adapter),
        scheduling=SchedulingClass(digest(context.tenant), body.priority),
        score_prompts=prompt_logprobs is not None,
        pinned_fingerprint=context.pinned_fingerprint,
        images=images,
    )
