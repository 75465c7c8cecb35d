"""A generation's tokens as text, each choice ending at the token that completes a stop string."""

from collections.abc import Callable

import msgspec

from baton_gateway.api.sampling import SamplingBody
from baton_gateway.fleet.generation import Generation, SequenceState, TokenArrivals
from baton_gateway.model import ServedModel
from baton_gateway.text.detokenizer import IncrementalDetokenizer
from baton_gateway.text.stops import StopStrings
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


class ChoiceOutput:
    def __init__(
        self, sequence: SequenceState, text: IncrementalDetokenizer, unseen: _Unseen, keep_stop: bool
    ):
        self.index = sequence.index
        self.prompt = sequence.prompt
        self.scores = sequence.scores  # of the prompt's tokens after the first, if they were asked for
        self.num_tokens = 0
        self._text_length = 0
        self.finished = False
        self.stop_string: str | None = None  # the stop string that ended it
        self._min_tokens = sequence.sampling.min_tokens
        self._textless_stops = () if keep_stop else sequence.sampling.stop_tokens
        self._text = text
        self._unseen = unseen
        self._stops = StopStrings(list(unseen.stops), keep_stop=keep_stop) if unseen.stops else None

    def read(self, token: Token, num_generated: int) -> "TokenDelta":
        self.num_tokens += 1
        offset, finish = self._text_length, token.finish
        # A grammar can also stop a choice, and then the last token is part of the text.
        text = "" if finish == "stop" and token.id in self._textless_stops else self._text.push(token.id)
        if finish:
            text += self._text.flush()
        self._text_length += len(text)
        if self._stops:
            text += self._unseen.stand_ins.get(token.id, "")
            text, stop = self._stops.push(text, armed=self.num_tokens >= self._min_tokens)
            if stop is not None:
                finish, self.stop_string = "stop", self._unseen.stops[stop]
            elif finish:
                text += self._stops.flush()
            text = text.translate(self._unseen.removal)
        return TokenDelta(self, token, text, offset, finish, num_generated)


class TokenDelta(msgspec.Struct, gc=False):
    choice: ChoiceOutput
    token: Token | None  # None only ends a choice that generates nothing
    text: str
    offset: int  # where the token starts in the choice's text; `text` lags while a stop string may be forming
    finish: FinishReason | None
    num_generated: int  # by all the choices, up to and with this token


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
        generation: Generation,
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
        self.num_generated = 0
        self.num_unfinished = len(generation.sequences)
        self._prompt_tokens = sum(map(len, generation.prompts))
        self._choices = [
            ChoiceOutput(
                sequence,
                IncrementalDetokenizer(model.tokenizer, hidden, starts_text=starts_text),
                unseen,
                body.include_stop_str_in_output,
            )
            for sequence in generation.sequences
        ]

    def read(self, tokens: TokenArrivals, stop: Callable[[SequenceState], None]) -> list[TokenDelta]:
        deltas = []
        for sequence, token in tokens:
            choice = self._choices[sequence.index]
            if choice.finished:  # decode ran ahead of a stop string
                continue
            if token.index >= len(choice.prompt):
                self.num_generated += 1
                delta = choice.read(token, self.num_generated)
            elif token.finish:
                delta = TokenDelta(choice, None, "", 0, token.finish, self.num_generated)
            else:
                continue
            deltas.append(delta)
            if delta.finish:
                choice.finished = True
                self.num_unfinished -= 1
                stop(sequence)
        return deltas

    def close(self) -> None:
        """Free the generation's tokens now. Its parts refer to each other, so they would await a full GC."""
        self.generation.unread_tokens.clear()
        for sequence in self.generation.sequences:
            for tokens in (sequence.prompt, sequence.scores, sequence.output):
                tokens.clear()

    def usage(self, num_generated: int) -> Usage:
        """A prompt counts once, however many choices it has."""
        details = PromptDetails(sum(self.generation.cached_tokens.values()))
        return Usage(self._prompt_tokens, num_generated, self._prompt_tokens + num_generated, details)
