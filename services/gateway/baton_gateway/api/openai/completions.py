"""`/v1/completions`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from baton_gateway.api.choices import ChoiceOutput, Choices, TokenDelta
from baton_gateway.api.formats import ResponseFormat
from baton_gateway.api.prompts import empty_prompt
from baton_gateway.api.reply import ChoicesReply
from baton_gateway.api.sampling import (
    ChoicesBody,
    Count,
    RequestContext,
    SamplingBody,
    TopLogprobs,
    alternatives,
    encode_text,
    plan_generation,
)
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_CHOICES
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import ReplyShape, build_grammar
from baton_gateway.text.detokenizer import IncrementalDetokenizer
from baton_wire.tokens import Token

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.REFUSED,
        "n_predict": (),  # -1 asks for no limit, and here the default is one
        "num_predict": (),
    }

    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = None
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or (
            self.response_format is not None and self.response_format.type != "text"
        )


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise invalid("prompt", "prompt must be a text, a list of token ids, or a list of either.")
    if (choices := len(body.prompt) * body.n) > MAX_CHOICES:
        raise invalid(
            "prompt", f"The prompts times n make {choices:,} choices, but the limit is {MAX_CHOICES:,}."
        )
    return cast(list[str | list[int]], body.prompt)


def _tokens(prompt: str | list[int], body: CompletionBody, context: RequestContext) -> list[int]:
    if isinstance(prompt, str):
        return encode_text(prompt, body, context, "prompt", add_special_tokens=body.add_special_tokens)
    if not prompt:
        raise empty_prompt("prompt")
    return prompt


def prepare_completion(body: CompletionBody, context: RequestContext) -> "CompletionReply":
    if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        raise invalid("max_tokens", "max_tokens must be at least 1, unless echo or prompt_logprobs is set.")
    logprobs = None if body.logprobs is None else alternatives(body.logprobs, context, "logprobs")
    prompt_logprobs = body.prompt_alternatives(context)
    scored = [count for count in (logprobs if body.echo else None, prompt_logprobs) if count is not None]
    prompts = _prompts(body)
    answer = body.answer(body.response_format.answer() if body.response_format else None)
    generation = plan_generation(
        body,
        context,
        [_tokens(prompt, body, context) for prompt in prompts],
        prompt_param="prompt",
        max_tokens=body.max_tokens,
        max_tokens_param="max_tokens",
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=logprobs,
        grammar=build_grammar(ReplyShape(answer=answer), context.model.tokenizer) if answer else None,
        prompt_logprobs=max(scored, default=None),
    )
    choices = Choices(generation, context.model, body, starts_text=False)
    if body.truncate_prompt_tokens is not None:
        prompts = list(generation.prompts)
    return CompletionReply(body, context.model, choices, prompts, prompt_logprobs)


@dataclass
class _Opening:
    """What a choice's first chunk says of its prompt."""

    text: str = ""
    columns: dict[str, Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


class CompletionReply(ChoicesReply):
    KIND = CHUNK_KIND = "text_completion"
    LOGPROB_BYTES = 200

    def __init__(
        self,
        body: CompletionBody,
        model: ServedModel,
        choices: Choices,
        prompts: list[str | list[int]],
        prompt_logprobs: int | None,
    ):
        super().__init__(body, model, choices)
        self._echoed = prompts if body.echo else None
        self._logprobs = choices.generation.sampling.logprobs
        self._prompt_logprobs = prompt_logprobs
        self._openings: dict[int, _Opening] = {}  # by prompt, for all its choices
        self._repeats_prompts |= body.echo
        self.score_lists = (body.echo and self._logprobs is not None) + (prompt_logprobs is not None)

    def weight(self, deltas: list[TokenDelta]) -> int:
        weight = super().weight(deltas)
        if self._repeats_prompts:
            beginning = {delta.choice for delta in deltas if delta.choice.index not in self._begun}
            each = 1 + self.choices.generation.sampling.prompt_logprobs
            weight += each * sum(len(choice.prompt) for choice in beginning)
        return weight

    def _chunk_choice(self, delta: TokenDelta) -> dict[str, Any]:
        logprobs = None if self._logprobs is None else self._columns([delta], self._logprobs)
        return {
            "index": delta.choice.index,
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }

    def _first_chunks(self, delta: TokenDelta) -> bytes:
        return self._chunk(self._whole_choice([delta]), delta.token, delta.num_generated)

    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]:
        """As the last step's chunk, but with the opening and all the steps' text and log-probabilities."""
        opening = self._opening(deltas[0].choice)
        logprobs = None if self._logprobs is None else self._columns(deltas, self._logprobs)
        if logprobs and opening.columns:
            logprobs = {name: opening.columns[name] + column for name, column in logprobs.items()}
        text = opening.text + "".join([delta.text for delta in deltas])
        return self._chunk_choice(deltas[-1]) | {"text": text, "logprobs": logprobs} | opening.fields

    def _columns(self, deltas: list[TokenDelta], count: int) -> dict[str, Any]:
        start = len(self._opening(deltas[0].choice).text)
        return self._describe.columns(
            [(delta.token, start + delta.offset) for delta in deltas if delta.token], count
        )

    def _opening(self, choice: ChoiceOutput) -> _Opening:
        number = choice.index // self.choices.generation.n
        if number not in self._openings:
            if not self.streamed:  # the choices are written in order, so earlier prompts are done with
                self._openings.clear()
            opening = self._openings[number] = _Opening()
            if self._token_ids:
                opening.fields["prompt_token_ids"] = choice.prompt
            if self._prompt_logprobs is not None:
                opening.fields["prompt_logprobs"] = self._describe.of_prompt(
                    choice.scores, self._prompt_logprobs
                )
            if self._echoed:
                prompt = self._echoed[number]
                opening.text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(prompt)
            if self._echoed and self._logprobs is not None:
                opening.columns = self._describe.columns(self._placed(choice, opening.text), self._logprobs)
        return self._openings[number]

    def _placed(self, choice: ChoiceOutput, text: str) -> list[tuple[Token, int]]:
        """The prompt's tokens, each with the place where its text starts."""
        tokenizer = self._model.tokenizer
        # A BOS that the tokenizer added takes no room in the text.
        unwritten = {token for token in choice.prompt[:1] if not text.startswith(tokenizer.token_text(token))}
        stream = IncrementalDetokenizer(tokenizer, tokenizer.special & unwritten, starts_text=True)
        rows, offset = [], 0
        for token in (Token("", 0, choice.prompt[0]), *choice.scores):
            rows.append((token, min(offset, len(text))))
            offset += len(stream.push(token.id))
        return rows
