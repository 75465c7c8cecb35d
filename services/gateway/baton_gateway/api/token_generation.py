"""vLLM's `/inference/v1/generate`: token ids in and out, for trainers, with each token's candidate set."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.json import encode

from baton_gateway.api.body import Body, BodyReader
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.openai.completions import CompletionBody, CompletionReply
from baton_gateway.api.sampling import RequestContext, plan_generation
from baton_gateway.api.transcript import Transcript
from baton_gateway.errors import invalid
from baton_gateway.parsers.grammar import ReplyShape, build_grammar
from baton_wire.tokens import Token

_FINAL_ONLY = 2  # vLLM's `RequestOutputKind`


class _SamplingParams(CompletionBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {**CompletionBody.REFUSED, "output_kind": (_FINAL_ONLY,)}
    IGNORED: ClassVar[frozenset[str]] = CompletionBody.IGNORED | {"detokenize"}


class TokensBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {"features": (), "kv_transfer_params": (), "stream": (False,)}
    IGNORED: ClassVar[frozenset[str]] = frozenset({"request_id"})

    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: dict[str, Any]
    cache_salt: str | None = None
    priority: int | None = None
    system_fingerprint: str | None = None

    def as_completion(self, reader: BodyReader) -> CompletionBody:
        shared = {
            name: getattr(self, name) for name in ("model", "cache_salt", "priority", "system_fingerprint")
        }
        given = {name: value for name, value in shared.items() if value is not None}
        body = reader.read(
            encode(self.sampling_params | given | {"prompt": self.token_ids}), None, _SamplingParams
        )
        for name in ("stream", "echo"):
            if getattr(body, name):
                raise invalid(name, f"Baton does not support {name} on this route. Use /v1/completions.")
        return body


def _num_candidates(body: CompletionBody, context: RequestContext) -> int | None:
    """Return the most tokens that the sampler can choose among, or None if no sets are to be returned."""
    model, vocab_size = context.model, context.capacity.vocab_size
    top_k, top_p, min_p = (
        getattr(model.defaults, name) if getattr(body, name) is None else getattr(body, name)
        for name in ("top_k", "top_p", "min_p")
    )
    if not model.settings.return_sampling_mask:
        return None
    if 0 < top_k < vocab_size:
        return int(top_k)
    if top_p < 1 or min_p > 0:
        raise invalid("top_k", "--return-sampling-mask needs a bound on the candidates. Set top_k as well.")
    return None


def prepare_tokens(body: CompletionBody, context: RequestContext) -> "TokensReply":
    if body.max_tokens == 0:
        raise invalid("max_tokens", "max_tokens must be at least 1.")
    logprobs = context.num_top_logprobs(body.logprobs, "logprobs")
    candidates = _num_candidates(body, context)
    # Among processed log-probabilities, the candidates are those that are finite.
    reported = logprobs if candidates is None else max(candidates, logprobs or 0)
    model, constraint = context.model, body.format_constraint()
    grammar = build_grammar(ReplyShape(constraint=constraint), model.tokenizer) if constraint else None
    prompt = [token for token in body.prompt if isinstance(token, int)]
    scored = body.num_prompt_logprobs(context)
    generation = plan_generation(body, context, [prompt], "token_ids", grammar, reported, scored)
    choices = Choices(generation, model, body, starts_text=False)
    return TokensReply(body, context, choices, logprobs, has_candidates=candidates is not None)


class TokensReply(CompletionReply):
    __slots__ = ("_has_candidates",)

    def __init__(
        self,
        body: CompletionBody,
        context: RequestContext,
        choices: Choices,
        logprobs: int | None,
        has_candidates: bool,
    ):
        super().__init__(body, context, choices, [])
        self._logprobs = logprobs
        self._has_candidates = has_candidates
        self._returns_token_ids = True

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        pieces = super().whole(transcript)
        yield b'{"request_id":%b,%b' % (encode(self.generation.request_id), next(pieces)[1:])
        yield from pieces

    def _prompt_fields(self) -> dict[str, Any]:
        if (num_top := self._prompt_logprobs) is None:
            return {"prompt_logprobs": None}
        return {"prompt_logprobs": self._formatter.prompt_logprobs(self.generation.groups[0].scores, num_top)}

    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]:
        tokens = [delta.token for delta in deltas if delta.token]
        return {
            "index": deltas[0].choice.index,
            "finish_reason": deltas[-1].finish,
            "logprobs": None if self._logprobs is None else {"content": list(map(self._entry, tokens))},
            "sampling_mask": list(map(_candidates, tokens)) if self._has_candidates else None,
        }

    def _entry(self, token: Token) -> dict[str, Any]:
        """Name a token in both of vLLM's ways: by `token_id`, and before 0.32 by `token`."""

        def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
            return {"token_id": token_id, "token": f"token_id:{token_id}", "logprob": logprob}

        top = [describe(*each) for each in token.top[: self._logprobs] if each[1] > -math.inf]
        return describe(token.id, token.logprob) | {"top_logprobs": top}


def _candidates(token: Token) -> list[int]:
    return [token_id for token_id, logprob in token.top if logprob > -math.inf]
