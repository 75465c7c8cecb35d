"""A generation's tokens as text, each choice ending at the token that completes a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from baton_gateway.fleet import generation as fleet
from baton_gateway.model import ServedModel
from baton_gateway.text.stops import StopStrings
from baton_gateway.text.stream import TextStream
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.messages import FinishReason, Token


class Choice:
    def __init__(self, sequence: fleet.Sequence, text: TextStream, stops: StopStrings | None):
        self.index = sequence.index
        self.prompt = sequence.prompt
        self.scores = sequence.scores  # of the prompt's tokens after the first, if they were asked for
        self.length = 0
        self.characters = 0
        self.finished = False
        self._min_tokens = sequence.sampling.min_tokens
        self._stop_tokens = sequence.sampling.stop_tokens
        self._text = text
        self._stops = stops

    def read(self, token: Token) -> tuple[str, FinishReason | None]:
        self.length += 1
        finish = token.finish
        # A grammar can also stop a choice, and then the last token is part of the text.
        text = "" if finish == "stop" and token.id in self._stop_tokens else self._text.push(token.id)
        if finish:
            text += self._text.flush()
        self.characters += len(text)
        if self._stops:
            text, stopped = self._stops.push(text, armed=self.length >= self._min_tokens)
            if stopped:
                finish = "stop"
            elif finish:
                text += self._stops.flush()
        return text, finish


@dataclass(slots=True)
class Step:
    choice: Choice
    token: Token | None  # None only ends a choice that generates nothing
    text: str
    offset: int  # where the token starts in the choice's text; `text` lags while a stop string may be forming
    finish: FinishReason | None
    generated: int  # by all the choices, up to and with this token


class Choices:
    def __init__(
        self, generation: fleet.Generation, model: ServedModel, stops: Sequence[str], *, starts_text: bool
    ):
        self.generation = generation
        self.generated = 0
        self.unfinished = len(generation.sequences)
        self._prompt_tokens = sum(map(len, generation.prompts))
        self._choices = [
            Choice(
                sequence,
                TextStream(model.tokenizer, model.hidden_tokens, starts_text=starts_text),
                StopStrings(stops) if stops else None,
            )
            for sequence in generation.sequences
        ]

    def read(
        self, tokens: list[tuple[fleet.Sequence, Token]], stop: Callable[[fleet.Sequence], None]
    ) -> list[Step]:
        steps = []
        for sequence, token in tokens:
            choice = self._choices[sequence.index]
            if choice.finished:  # decode ran ahead of a stop string
                continue
            if token.index >= len(choice.prompt):
                self.generated += 1
                offset = choice.characters
                text, finish = choice.read(token)
                steps.append(Step(choice, token, text, offset, finish, self.generated))
            elif finish := token.finish:
                steps.append(Step(choice, None, "", 0, finish, self.generated))
            if finish:
                choice.finished = True
                self.unfinished -= 1
                stop(sequence)
        return steps

    def usage(self, generated: int) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = self.generation.sequences[:: self.generation.n]
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
        }


def logprob_entry(tokenizer: Tokenizer, token: Token) -> dict[str, Any]:
    """A token's log-probabilities as chat and responses show them."""

    def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        return {"token": tokenizer.token_text(token_id), "logprob": logprob, "bytes": list(data)}

    return describe(token.id, token.logprob) | {"top_logprobs": [describe(*other) for other in token.top]}
