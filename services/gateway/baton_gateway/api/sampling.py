"""The fields that all generating routes share, and the `Generation` that they describe."""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway import limits
from baton_gateway.api import foreign_fields
from baton_gateway.api.body import Body
from baton_gateway.api.formats import Source, StructuredOutputs, grammar_answer, only_answer
from baton_gateway.api.prompts import check_ids, encode_prompt, output_limit
from baton_gateway.errors import invalid, quoted
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.fleet.generation import Generation
from baton_gateway.generation_config import Penalty, Probability, RepetitionPenalty, Temperature, TopK
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import OutputConstraint
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Sampling
from baton_wire.metadata import digest

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
TopLogprobs = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 is the vocabulary
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)]

NO_SEED = (None, -1)

_MASK = -1e8  # a bias that no logit outweighs, and that the engine still admits
_TINY = 1e-5  # a temperature or top_p below this is greedy, and would only overflow the sampler


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Body, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = foreign_fields.UNSUPPORTED
    ALIASES: ClassVar[Mapping[str, str]] = foreign_fields.aliases("max_tokens")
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
    min_tokens: Count = 0
    stop: Stop | Stops = msgspec.field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = msgspec.field(
        default_factory=list
    )
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)] = ""
    system_fingerprint: Annotated[str, Meta(max_length=256)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    grammar: Source = ""  # this and the next are llama.cpp's
    json_schema: dict[str, Any] | None = None

    @property
    def has_max_tokens(self) -> bool:
        """Whether anything but the context limits the reply's length."""
        return True

    @property
    def needs_grammar(self) -> bool:
        """Whether preparing the request may have to compile one."""
        return (
            bool(self.grammar)
            or self.json_schema is not None
            or self.structured_outputs != StructuredOutputs()
        )

    def answer(self, own: OutputConstraint | None) -> OutputConstraint | None:
        """The one constraint on the content. `own` is from the route's own field."""
        schema = (
            None
            if self.json_schema is None
            else OutputConstraint("json_schema", self.json_schema, strict=True)
        )
        grammar = grammar_answer("grammar", self.grammar) if self.grammar else None
        if answer := only_answer([own, *self.structured_outputs.answers(), schema, grammar]):
            self.refuse_min_tokens(answer.param)
        return answer

    def refuse_min_tokens(self, param: str) -> None:
        if self.min_tokens:
            raise invalid(
                "min_tokens", f"min_tokens cannot be combined with {param}, which decides where a reply ends."
            )

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class ChoicesBody(SamplingBody, kw_only=True):
    """Of chat and completions."""

    prompt_logprobs: TopLogprobs | None = None

    def prompt_alternatives(self, context: "RequestContext") -> int | None:
        if self.prompt_logprobs is None:
            return None
        if self.stream:
            raise invalid("prompt_logprobs", "prompt_logprobs cannot be streamed. Leave out one of the two.")
        return alternatives(self.prompt_logprobs, context, "prompt_logprobs")


class RequestContext(msgspec.Struct, frozen=True):
    """What a route needs, besides the body, to prepare a request."""

    request_id: str
    tenant: str
    model: ServedModel
    capacity: Capacity
    pinned_fingerprint: str | None  # the only fingerprint of workers that may serve it


def encode_text(
    text: str, body: SamplingBody, context: RequestContext, param: str, *, add_special_tokens: bool
) -> list[int]:
    limit = context.capacity.context_limit if body.truncate_prompt_tokens is None else None
    return encode_prompt(text, context.model.tokenizer, limit, param, add_special_tokens=add_special_tokens)


def _truncated(prompt: list[int], body: SamplingBody, room: int) -> list[int]:
    if body.truncate_prompt_tokens is None:
        return prompt
    if body.truncate_prompt_tokens == 0:
        raise invalid(
            "truncate_prompt_tokens", "truncate_prompt_tokens must be at least 1, or -1 for what fits."
        )
    length = max(room, 1) if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    return prompt[-length:] if body.truncation_side == "left" else prompt[:length]


def alternatives(asked: int, context: RequestContext, param: str) -> int:
    """How many to report beside each token."""
    vocab_size, allowed = context.capacity.vocab_size, context.model.settings.max_logprobs
    most = vocab_size if allowed == -1 else min(allowed, vocab_size)
    if (count := vocab_size if asked == -1 else asked) > most:
        raise invalid(param, f"{param} is {asked:,}, but at most {most:,} are allowed. See --max-logprobs.")
    return count


def _seed(seed: int | None) -> int:
    if seed is None or seed in NO_SEED:
        return secrets.randbits(53)  # which JavaScript reads from the response without rounding
    if not -(2**63) <= seed < 2**64:
        raise invalid("seed", "seed must fit in 64 bits.")
    return seed % 2**64


def _logit_bias(bias: dict[str, float], masked: list[int], vocab_size: int) -> tuple[tuple[int, float], ...]:
    by_id = {}
    for key, value in bias.items():
        if not re.fullmatch(r"-?[0-9]{1,18}", key):
            raise invalid(
                "logit_bias", f"The keys of logit_bias are token ids, and {quoted(key)} is not one."
            )
        by_id[int(key)] = value
    check_ids(by_id, vocab_size, "logit_bias")
    by_id |= {token: _MASK for token in masked if 0 <= token < vocab_size}
    return tuple(sorted(by_id.items()))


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
    check_ids(body.stop_token_ids, vocab_size, "stop_token_ids")
    # After a finished grammar nothing but the end of the turn can follow.
    eos: Iterable[int] = () if body.ignore_eos and not grammar else context.model.eos_tokens
    greedy = setting("temperature") < _TINY or setting("top_p") < _TINY
    return Sampling(
        seed=_seed(body.seed),
        temperature=0.0 if greedy else setting("temperature"),
        top_p=1.0 if greedy else setting("top_p"),
        top_k=setting("top_k") if 0 < setting("top_k") < vocab_size else 0,
        min_p=setting("min_p"),
        repetition_penalty=setting("repetition_penalty"),
        presence_penalty=setting("presence_penalty"),
        frequency_penalty=setting("frequency_penalty"),
        logit_bias=_logit_bias(body.logit_bias, context.model.defaults.masked_tokens, vocab_size),
        min_tokens=body.min_tokens,
        stop_tokens=tuple(
            sorted({*body.stop_token_ids, *(token for token in eos if 0 <= token < vocab_size)})
        ),
        logprobs=logprobs,
        grammar=grammar,
        prompt_logprobs=prompt_logprobs,
        logprobs_mode=context.model.settings.logprobs_mode,
    )


def plan_generation(
    body: SamplingBody,
    context: RequestContext,
    prompts: list[list[int]],
    *,
    prompt_param: str,
    max_tokens: int | None,
    max_tokens_param: str,
    default_max_tokens: int | None = None,
    logprobs: int | None,
    grammar: str | None,
    prompt_logprobs: int | None = None,
) -> Generation:
    context_limit = context.capacity.context_limit
    room = context_limit - (default_max_tokens or 1 if max_tokens is None else max_tokens)
    prompts = [_truncated(prompt, body, room) for prompt in prompts]
    lengths = [
        output_limit(
            len(prompt), max_tokens, default_max_tokens, context_limit, prompt_param, max_tokens_param
        )
        for prompt in prompts
    ]
    for prompt in prompts:
        check_ids(prompt, context.capacity.vocab_size, prompt_param)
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
        cache_key=CacheKey(salt=digest([context.tenant, body.cache_salt])),
        score_prompts=prompt_logprobs is not None,
        pinned_fingerprint=context.pinned_fingerprint,
    )
