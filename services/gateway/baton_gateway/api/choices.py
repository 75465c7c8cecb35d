"""Detokenizes a generation's choices as their tokens arrive, and ends each at its first stop string."""

from collections.abc import Callable

import msgspec

from baton_gateway.api.sampling import SamplingBody
from baton_gateway.fleet.generation import Generation, SequenceState, TokenArrivals
from baton_gateway.model import ServedModel
from baton_gateway.text.detokenizer import IncrementalDetokenizer
from baton_gateway.text.stops import StopStrings
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.messages import FinishReason
from baton_wire.tokens import Token


class _StopTable:
    """A request's stop strings, rewritten so that they can also match special tokens.

    A hidden special token yields no text, but a stop string may name one. For matching, each such token is
    replaced by a lone surrogate, which never occurs in decoded text.
    """

    def __init__(self, tokenizer: Tokenizer, stops: list[str], hidden: frozenset[int], keep_stop: bool):
        self.keep_stop = keep_stop  # whether the text includes the stop string or token that ends it
        named = sorted(hidden & {token for stop in stops for token in tokenizer.specials_in(stop)})
        self.placeholders = {token: chr(0xD800 + index % 2048) for index, token in enumerate(named)}
        self.remove_placeholders = dict.fromkeys(map(ord, self.placeholders.values()))
        self.stops = {stop: stop for stop in stops}  # from the form that is matched to the client's
        for stop in stops if named else ():
            parts = tokenizer.split_at_specials(stop)
            parts[1::2] = [self.placeholders.get(tokenizer.added[part], part) for part in parts[1::2]]
            self.stops["".join(parts)] = stop


class ChoiceOutput:
    """The detokenizer and the stop-string matcher of one choice."""

    __slots__ = (
        "_detokenizer", "_hidden_stop_tokens", "_min_tokens", "_stop_table", "_stops", "_text_length",
        "cut_by", "finished", "index", "num_tokens", "prompt", "scores", "stop_string",
    )  # fmt: skip

    def __init__(self, sequence: SequenceState, detokenizer: IncrementalDetokenizer, table: _StopTable):
        self.index = sequence.index
        self.prompt = sequence.prompt
        self.scores = sequence.scores
        self.num_tokens = 0
        self.finished = False
        self.stop_string: str | None = None  # the one that ended the choice
        self.cut_by: str | None = None  # the same, unless it only names the token that ended the model's turn
        self._text_length = 0
        self._min_tokens = sequence.sampling.min_tokens
        self._hidden_stop_tokens = () if table.keep_stop else sequence.sampling.stop_tokens
        self._detokenizer = detokenizer
        self._stop_table = table
        self._stops = StopStrings(list(table.stops), keep_stop=table.keep_stop) if table.stops else None

    def read(self, token: Token, num_generated: int) -> "TokenDelta":
        self.num_tokens += 1
        offset, finish = self._text_length, token.finish
        # A grammar can also stop a choice, and then the last token is part of the text.
        is_hidden = finish == "stop" and token.id in self._hidden_stop_tokens
        text = "" if is_hidden else self._detokenizer.push(token.id)
        if finish:
            text += self._detokenizer.flush()
        self._text_length += len(text)
        if self._stops:
            text += self._stop_table.placeholders.get(token.id, "")
            text, stop = self._stops.push(text, enabled=self.num_tokens >= self._min_tokens)
            if stop is not None:
                finish, self.stop_string = "stop", self._stop_table.stops[stop]
                self.cut_by = None if is_hidden else self.stop_string
            elif finish:
                text += self._stops.flush()
            text = text.translate(self._stop_table.remove_placeholders)
        return TokenDelta(self, token, text, offset, finish, num_generated)


class TokenDelta(msgspec.Struct, gc=False):
    """One generated token, with the text that it adds to its choice."""

    choice: ChoiceOutput
    token: Token | None  # None if a chunk or a whole choice carries no token
    text: str
    offset: int  # of the token in the choice's text; `text` lags behind while a stop string may be forming
    finish: FinishReason | None
    num_generated: int  # by all the request's choices so far, including this token


class PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choices:
    __slots__ = ("_choices", "generation", "has_stop_strings", "num_generated", "num_unfinished")

    def __init__(
        self,
        generation: Generation,
        model: ServedModel,
        body: SamplingBody,
        *,
        starts_text: bool,
        markers: frozenset[int] = frozenset(),
    ):
        """Special tokens are left out of the text, except `markers`, which a parser needs to see.

        `starts_text` is false if the output continues given text, and so keeps its leading space.
        """
        hidden = model.tokenizer.special_except(markers) if body.skip_special_tokens else frozenset()
        # Like EOS, the model's own stop strings are off under `ignore_eos`. They never cut a grammar short.
        model_stops = [] if body.ignore_eos or generation.sampling.grammar else model.defaults.stops
        stops = [*body.stops, *model_stops]
        table = _StopTable(model.tokenizer, stops, hidden, body.include_stop_str_in_output)
        self.generation = generation
        self.has_stop_strings = bool(stops)
        self.num_generated = 0
        self.num_unfinished = len(generation.sequences)
        self._choices = [
            ChoiceOutput(
                sequence, IncrementalDetokenizer(model.tokenizer, hidden, starts_text=starts_text), table
            )
            for sequence in generation.sequences
        ]

    def read(self, tokens: TokenArrivals, stop: Callable[[SequenceState], None]) -> list[TokenDelta]:
        """Convert newly arrived tokens to deltas, and call `stop` for each choice that finishes."""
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
        """Free tokens and pixels now. The generation has reference cycles, so they would await a full GC."""
        generation = self.generation
        generation.unread_tokens.clear()
        generation.images, generation.error = (), None  # an error's traceback holds the whole request
        for sequence in generation.sequences:
            for tokens in (sequence.prompt, sequence.scores, sequence.output):
                tokens.clear()

    def usage(self, num_generated: int) -> Usage:
        """Count each prompt once, however many choices it has."""
        num_prompt_tokens = self.generation.num_prompt_tokens
        details = PromptDetails(self.generation.num_cached_tokens)
        return Usage(num_prompt_tokens, num_generated, num_prompt_tokens + num_generated, details)
