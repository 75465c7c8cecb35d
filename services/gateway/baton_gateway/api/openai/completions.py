"""The `/v1/completions` route."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from baton_gateway.api.choices import ChoiceOutput, Choices, TokenDelta
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.prompts import empty_prompt_error
from baton_gateway.api.reply import ChoicesReply
from baton_gateway.api.sampling import ChoicesBody, MaxTokens, RequestContext, TopLogprobs, plan_generation
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_CHOICES
from baton_gateway.parsers.grammar import ReplyShape, build_grammar
from baton_gateway.text.detokenizer import IncrementalDetokenizer
from baton_wire.tokens import Token

Prompts = list[str | list[int]]

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        **ChoicesBody.REFUSED,
        "n_predict": (),  # -1 is not this route's default, so it counts as `max_tokens` too
        "num_predict": (),
    }

    prompt: str | list[str | int | list[int]]
    max_tokens: MaxTokens | None = None
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @property
    def output_limit(self) -> int | None:
        if self.max_tokens is None:
            return _DEFAULT_MAX_TOKENS
        return None if self.max_tokens == -1 else self.max_tokens


def _prompts(body: CompletionBody) -> Prompts:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise invalid("prompt", "prompt must be a text, a list of token ids, or a list of either.")
    if (num_choices := len(body.prompt) * body.n) > MAX_CHOICES:
        raise invalid(
            "prompt", f"The prompts times n make {num_choices:,} choices, but the limit is {MAX_CHOICES:,}."
        )
    return cast(Prompts, body.prompt)


def _token_ids(prompt: str | list[int], body: CompletionBody, context: RequestContext) -> list[int]:
    if isinstance(prompt, str):
        return context.encode_prompt(prompt, body, "prompt", body.add_special_tokens)
    if not prompt:
        raise empty_prompt_error("prompt")
    return prompt


def prepare_completion(body: CompletionBody, context: RequestContext) -> "CompletionReply":
    if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        raise invalid("max_tokens", "max_tokens must be at least 1, unless echo or prompt_logprobs is set.")
    logprobs = context.num_top_logprobs(body.logprobs, "logprobs")
    prompt_logprobs = body.num_prompt_logprobs(context)
    # With `echo`, `logprobs` covers the prompt too.
    scored = max(prompt_logprobs or 0, logprobs) if body.echo and logprobs is not None else prompt_logprobs
    model, prompts, constraint = context.model, _prompts(body), body.format_constraint()
    token_ids = [_token_ids(prompt, body, context) for prompt in prompts]
    grammar = build_grammar(ReplyShape(constraint=constraint), model.tokenizer) if constraint else None
    generation = plan_generation(body, context, token_ids, "prompt", grammar, logprobs, scored)
    choices = Choices(generation, model, body, starts_text=False)
    if body.truncate_prompt_tokens is not None:
        prompts = list(generation.prompts)
    return CompletionReply(body, context, choices, prompts)


@dataclass
class _PromptEcho:
    """The parts of a choice that repeat its prompt. A stream sends them in the choice's first chunk."""

    text: str = ""
    columns: dict[str, Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


class CompletionReply(ChoicesReply):
    OBJECT = CHUNK_OBJECT = "text_completion"
    LOGPROB_BYTES = 200

    __slots__ = ("_echoed_prompts", "_echoes", "_logprobs", "_prompt_logprobs")

    def __init__(self, body: CompletionBody, context: RequestContext, choices: Choices, prompts: Prompts):
        super().__init__(body, context.model, choices)
        self._echoed_prompts = prompts if body.echo else None
        self._logprobs = self.generation.sampling.logprobs
        self._prompt_logprobs = prompt_logprobs = body.num_prompt_logprobs(context)
        self._echoes: dict[int, _PromptEcho] = {}  # by prompt, shared by its choices
        self._repeats_prompts |= body.echo
        self.num_score_lists = (body.echo and self._logprobs is not None) + (prompt_logprobs is not None)

    def weight(self, deltas: list[TokenDelta]) -> int:
        weight = len(deltas) * self._delta_weight
        if self._repeats_prompts:
            starting = {delta.choice for delta in deltas if delta.choice.index not in self._started_choices}
            per_token = 1 + self.generation.sampling.prompt_logprobs
            weight += per_token * sum(len(choice.prompt) for choice in starting)
        return weight

    def _text_choice(self, index: int, text: str) -> dict[str, Any]:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def _chunk_choice(self, delta: TokenDelta) -> dict[str, Any]:
        choice = self._text_choice(delta.choice.index, delta.text)
        choice["finish_reason"] = delta.finish
        if self._logprobs is not None:
            choice["logprobs"] = self._columns([delta], self._logprobs)
        return choice

    def _next_chunk(self, delta: TokenDelta) -> bytes:
        if self._is_text_only and not delta.finish:
            return self._text_chunk(delta, delta.text)
        return self._chunk(self._chunk_choice(delta), delta)

    def _first_chunks(self, delta: TokenDelta) -> bytes:
        return self._chunk(self._whole_choice([delta]), delta)

    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]:
        """Build the last delta's chunk, with the prompt's echo and the text and logprobs of all deltas."""
        echo = self._prompt_echo(deltas[0].choice)
        logprobs = None if self._logprobs is None else self._columns(deltas, self._logprobs)
        if logprobs and echo.columns:
            logprobs = {name: echo.columns[name] + column for name, column in logprobs.items()}
        text = echo.text + "".join([delta.text for delta in deltas])
        return self._chunk_choice(deltas[-1]) | {"text": text, "logprobs": logprobs} | echo.fields

    def _columns(self, deltas: list[TokenDelta], num_top: int) -> dict[str, Any]:
        start = len(self._prompt_echo(deltas[0].choice).text)
        rows = [(delta.token, start + delta.offset) for delta in deltas if delta.token]
        return self._formatter.columns(rows, num_top)

    def _prompt_echo(self, choice: ChoiceOutput) -> _PromptEcho:
        index = choice.index // self.generation.n
        if index not in self._echoes:
            if not self.streamed:  # choices are encoded in order, so earlier echoes are no longer needed
                self._echoes.clear()
            echo = self._echoes[index] = _PromptEcho()
            if self._returns_token_ids:
                echo.fields["prompt_token_ids"] = choice.prompt
            if (num_top := self._prompt_logprobs) is not None:
                echo.fields["prompt_logprobs"] = self._formatter.prompt_logprobs(choice.scores, num_top)
            if self._echoed_prompts:
                prompt = self._echoed_prompts[index]
                echo.text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(prompt)
            if self._echoed_prompts and self._logprobs is not None:
                echo.columns = self._formatter.columns(self._token_offsets(choice, echo.text), self._logprobs)
        return self._echoes[index]

    def _token_offsets(self, choice: ChoiceOutput, text: str) -> list[tuple[Token, int]]:
        """Pair each token of the prompt with the offset at which it starts in `text`."""
        tokenizer = self._model.tokenizer
        # A BOS that the tokenizer added takes no room in the text.
        is_implicit = not text.startswith(tokenizer.token_text(choice.prompt[0]))
        hidden = tokenizer.special & {choice.prompt[0]} if is_implicit else frozenset()
        detokenizer = IncrementalDetokenizer(tokenizer, hidden, starts_text=True)
        rows, offset = [], 0
        for token in (Token("", 0, choice.prompt[0]), *choice.scores):
            rows.append((token, min(offset, len(text))))
            offset += len(detokenizer.push(token.id))
        return rows
