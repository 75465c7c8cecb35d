"""A generation's tokens as text, each choice ending at the token that completes a stop string."""

from collections.abc import Callable

import msgspec

from baton_gateway.api.sampling import SamplingBody
from baton_gateway.fleet import generation as fleet
from baton_gateway.model import ServedModel
from baton_gateway.text.stops import StopStrings
from baton_gateway.text.stream import TextStream
from baton_wire.messages import FinishReason
from baton_wire.tokens import Token


class _Unseen:
    """Special tokens give no text, but a stop string may name one.

    So while stops are matched, each named one stands as a lone surrogate, which decoded text never holds.
    """

    def __init__(self, model: ServedModel, stops: list[str], hidden: frozenset[int]):
        tokenizer = model.tokenizer
        named = sorted(hidden & {token for stop in stops for token in tokenizer.specials_in(stop)})
        self.stand_ins = {token: chr(0xD800 + place % 2048) for place, token in enumerate(named)}
        self.removal = dict.fromkeys(map(ord, self.stand_ins.values()))
        self.stops = {stop: stop for stop in stops}  # as they are matched, and as they were given
        for stop in stops if named else ():
            parts = tokenizer.split_at_specials(stop)
            parts[1::2] = [self.stand_ins.get(tokenizer.added[part], part) for part in parts[1::2]]
            self.stops["".join(parts)] = stop


class Choice:
    def __init__(self, sequence: fleet.Sequence, text: TextStream, unseen: _Unseen, keep_stop: bool):
        self.index = sequence.index
        self.prompt = sequence.prompt
        self.scores = sequence.scores  # of the prompt's tokens after the first, if they were asked for
        self.length = 0
        self.characters = 0
        self.finished = False
        self.stop: str | None = None  # the stop string that ended it
        self._min_tokens = sequence.sampling.min_tokens
        self._textless_stops = () if keep_stop else sequence.sampling.stop_tokens
        self._text = text
        self._unseen = unseen
        self._stops = StopStrings(list(unseen.stops), keep_stop=keep_stop) if unseen.stops else None

    def read(self, token: Token, generated: int) -> "Step":
        self.length += 1
        offset, finish = self.characters, token.finish
        # A grammar can also stop a choice, and then the last token is part of the text.
        text = "" if finish == "stop" and token.id in self._textless_stops else self._text.push(token.id)
        if finish:
            text += self._text.flush()
        self.characters += len(text)
        if self._stops:
            text += self._unseen.stand_ins.get(token.id, "")
            text, stop = self._stops.push(text, armed=self.length >= self._min_tokens)
            if stop is not None:
                finish, self.stop = "stop", self._unseen.stops[stop]
            elif finish:
                text += self._stops.flush()
            text = text.translate(self._unseen.removal)
        return Step(self, token, text, offset, finish, generated)


class Step(msgspec.Struct, gc=False):
    choice: Choice
    token: Token | None  # None only ends a choice that generates nothing
    text: str
    offset: int  # where the token starts in the choice's text; `text` lags while a stop string may be forming
    finish: FinishReason | None
    generated: int  # by all the choices, up to and with this token


class PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int


class Usage(msgspec.Struct, gc=False):
    """As OpenAI's completions report it."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choices:
    def __init__(
        self,
        generation: fleet.Generation,
        model: ServedModel,
        body: SamplingBody,
        *,
        starts_text: bool,
        markers: frozenset[int] = frozenset(),
    ):
        """`markers` are the special tokens that a parser is waiting for."""
        hidden = model.tokenizer.special - markers if body.skip_special_tokens else frozenset()
        # Like EOS, the model's own stop strings give way to `ignore_eos`. They never cut a grammar's text.
        own_stops = [] if body.ignore_eos or generation.sampling.grammar else model.defaults.stops
        unseen = _Unseen(model, [*body.stops, *own_stops], hidden)
        self.generation = generation
        self.generated = 0
        self.unfinished = len(generation.sequences)
        self._prompt_tokens = sum(map(len, generation.prompts))
        self._choices = [
            Choice(
                sequence,
                TextStream(model.tokenizer, hidden, starts_text=starts_text),
                unseen,
                body.include_stop_str_in_output,
            )
            for sequence in generation.sequences
        ]

    def read(self, tokens: fleet.Arrivals, stop: Callable[[fleet.Sequence], None]) -> list[Step]:
        steps = []
        for sequence, token in tokens:
            choice = self._choices[sequence.index]
            if choice.finished:  # decode ran ahead of a stop string
                continue
            if token.index >= len(choice.prompt):
                self.generated += 1
                step = choice.read(token, self.generated)
            elif token.finish:
                step = Step(choice, None, "", 0, token.finish, self.generated)
            else:
                continue
            steps.append(step)
            if step.finish:
                choice.finished = True
                self.unfinished -= 1
                stop(sequence)
        return steps

    def close(self) -> None:
        """Free the generation's tokens now. Its parts refer to each other, so they would await a full GC."""
        self.generation.unread.clear()
        for sequence in self.generation.sequences:
            for tokens in (sequence.prompt, sequence.scores, sequence.output):
                tokens.clear()

    def usage(self, generated: int) -> Usage:
        """A prompt counts once, however many choices it has."""
        details = PromptDetails(sum(self.generation.cached_tokens.values()))
        return Usage(self._prompt_tokens, generated, self._prompt_tokens + generated, details)
