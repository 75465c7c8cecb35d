"""`/v1/completions`."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from baton_gateway.api.choices import Choice, Choices, Step
from baton_gateway.api.formats import ResponseFormat
from baton_gateway.api.prompts import empty_prompt
from baton_gateway.api.reply import ChoicesReply
from baton_gateway.api.sampling import Context, Count, SamplingBody, TopLogprobs, encode_text, plan_generation
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_CHOICES
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import Shape, build_grammar
from baton_gateway.text.stream import TextStream
from baton_wire.messages import Token

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.REFUSED,
        "prompt_embeds": (),
        "suffix": ("",),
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


def _tokens(prompt: str | list[int], body: CompletionBody, context: Context) -> list[int]:
    if isinstance(prompt, str):
        return encode_text(prompt, body, context, "prompt", add_special_tokens=body.add_special_tokens)
    if not prompt:
        raise empty_prompt("prompt")
    return prompt


def prepare_completion(body: CompletionBody, context: Context) -> "CompletionReply":
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "max_tokens must be at least 1, unless echo is set.")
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
        logprobs=body.logprobs,
        grammar=build_grammar(Shape(answer=answer), context.model.tokenizer) if answer else None,
        score_prompts=body.echo and body.logprobs is not None,
    )
    choices = Choices(generation, context.model, body, starts_text=False)
    if body.truncate_prompt_tokens is not None:
        prompts = list(generation.prompts)
    return CompletionReply(body, context.model, choices, prompts)


class CompletionReply(ChoicesReply):
    KIND = CHUNK_KIND = "text_completion"

    def __init__(
        self, body: CompletionBody, model: ServedModel, choices: Choices, prompts: list[str | list[int]]
    ):
        super().__init__(body, model, choices)
        self._echoed = prompts if body.echo else None
        self._logprobs = body.logprobs is not None
        self._begun: set[int] = set()
        self._offsets = [0] * len(choices.generation.sequences)

    def weight(self, steps: list[Step]) -> int:
        if not self._echoed:
            return len(steps)
        beginning = {step.choice for step in steps if step.choice.index not in self._begun}
        return len(steps) + sum(len(choice.prompt) for choice in beginning)

    def _chunk_choice(self, step: Step) -> dict[str, Any]:
        return self._whole_choice([step])

    def _whole_choice(self, steps: list[Step]) -> dict[str, Any]:
        choice = steps[0].choice
        rows: list[tuple[Token, int]] = []  # each token, and where its text starts
        result: dict[str, Any] = {
            "index": choice.index,
            "text": "",
            "logprobs": None,
            "finish_reason": steps[-1].finish,
        }
        if choice.index not in self._begun:
            self._begun.add(choice.index)
            if self._token_ids:
                result["prompt_token_ids"] = choice.prompt
            if self._echoed:
                result["text"] = self._echo(
                    choice, self._echoed[choice.index // self.choices.generation.n], rows
                )
        result["text"] += "".join([step.text for step in steps])
        if self._logprobs:
            start = self._offsets[choice.index]
            rows += [(step.token, start + step.offset) for step in steps if step.token]
            result["logprobs"] = self._describe.columns(rows)
        return result

    def _echo(self, choice: Choice, prompt: str | list[int], rows: list[tuple[Token, int]]) -> str:
        tokenizer = self._model.tokenizer
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        self._offsets[choice.index] = len(text)
        if self._logprobs:
            # A BOS that the tokenizer added takes no room in the text.
            unwritten = {
                token for token in choice.prompt[:1] if not text.startswith(tokenizer.token_text(token))
            }
            stream = TextStream(tokenizer, tokenizer.special & unwritten, starts_text=True)
            offset = 0
            for token in (Token("", 0, choice.prompt[0]), *choice.scores):
                rows.append((token, min(offset, len(text))))
                offset += len(stream.push(token.id))
        return text
