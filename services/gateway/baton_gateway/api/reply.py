"""Base classes that encode a generation's deltas as a whole JSON response, or as server-sent events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from baton_gateway.api.choices import Choices, PromptDetails, TokenDelta, Usage
from baton_gateway.api.event_stream import named_event
from baton_gateway.api.event_template import INTEGER_SLOT, JSON_SLOT, as_template
from baton_gateway.api.fingerprints import with_date
from baton_gateway.api.logprobs import LogprobFormatter
from baton_gateway.api.sampling import NO_SEED, SamplingBody
from baton_gateway.api.transcript import Transcript
from baton_gateway.api.turn import PlannedTurn
from baton_gateway.errors import ApiError
from baton_gateway.model import ServedModel

_DONE = b"data: [DONE]\n\n"
_USAGE_SLOTS = Usage(INTEGER_SLOT, INTEGER_SLOT, INTEGER_SLOT, PromptDetails(INTEGER_SLOT))


class Reply(ABC):
    """Encodes the whole response of a route."""

    LOGPROB_BYTES: int  # memory that one logprob of an output token takes while it is being encoded

    __slots__ = (
        "_created", "_date", "_delta_weight", "_formatter", "_model", "_repeats_prompts", "_seed", "choices",
        "generation", "keeps_output", "num_score_lists", "streamed",
    )  # fmt: skip

    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices, date: str | None):
        self._date = date
        self.choices = choices
        self.generation = choices.generation
        self.streamed = body.stream
        self.keeps_output = not body.stream
        self.num_score_lists = 1  # how many times the response lists each prompt's logprobs
        self._repeats_prompts = body.return_token_ids or self.generation.score_prompts
        self._model = model
        self._created = int(time.time())
        self._seed = self.generation.sampling.seed if body.seed in NO_SEED else body.seed
        self._formatter = LogprobFormatter(model.tokenizer, by_id=body.return_tokens_as_token_ids)
        self._delta_weight = 1 + (self.generation.sampling.logprobs or 0)

    @abstractmethod
    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        """Yield the non-streaming response in pieces, each encoded only when it is asked for."""

    def whole_weight(self) -> int:
        """Estimate the cost of encoding the whole response, as a number of tokens and alternatives."""
        prompt_tokens = self.generation.num_prompt_tokens * self.generation.n if self._repeats_prompts else 0
        prompt_weight = prompt_tokens * (1 + self.generation.sampling.prompt_logprobs)
        return prompt_weight + self.choices.num_generated * self._delta_weight

    def _identity(self) -> dict[str, Any]:
        """Return the response's id, and the fields that a client sends back to repeat the answer."""
        fingerprint = self._model.system_fingerprint(self.generation.fingerprint)
        return {
            "id": self.generation.request_id,
            "model": self._model.name,
            "seed": self._seed,
            "system_fingerprint": with_date(fingerprint, self._date),
        }


class StreamableReply(Reply):
    """The reply of a route that can also answer with server-sent events."""

    HAS_OPENING_EVENTS = False

    __slots__ = ()

    @abstractmethod
    def events(self, deltas: list[TokenDelta]) -> bytes:
        """Encode new deltas as server-sent events."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> bytes: ...

    def opening_events(self) -> bytes:
        """Encode what a stream begins with, whether or not there is a token yet."""
        return b""

    def keep_alive_events(self) -> bytes:
        return b": keep-alive\n\n"

    def weight(self, deltas: list[TokenDelta]) -> int:
        """Estimate the cost of encoding deltas, in the same unit as `whole_weight`."""
        return len(deltas) * self._delta_weight


class EventsReply(StreamableReply):
    """A reply of one choice, streamed as named events. The whole response is what those events build.

    Its keep-alives are events too, because agents time the gaps between events, and comments do not count.
    """

    LOGPROB_BYTES = 1400  # the closing events repeat every logprob several times
    HAS_OPENING_EVENTS = True

    __slots__ = ("_call_id", "_parser", "_pending_events")

    def __init__(self, turn: PlannedTurn):
        super().__init__(turn.body, turn.model, turn.choices, turn.date)
        self._parser = turn.new_parser()
        self._call_id = turn.call_id
        self._pending_events: list[bytes] = []
        self.keeps_output = True

    @abstractmethod
    def _add_delta(self, delta: TokenDelta) -> None: ...

    @abstractmethod
    def _response(self) -> dict[str, Any]: ...

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        for deltas in transcript:
            self.events(deltas)
        yield encode(self._response())

    def events(self, deltas: list[TokenDelta]) -> bytes:
        for delta in deltas:
            self._add_delta(delta)
        events, self._pending_events = self._pending_events, []
        return b"".join(events)

    def _send(self, event: dict[str, Any]) -> None:
        if self.streamed:
            self._pending_events.append(named_event(event))


class ChoicesReply(StreamableReply):
    """A reply with a `choices` list, streamed as one chunk for each token."""

    OBJECT: str
    CHUNK_OBJECT: str

    __slots__ = (
        "_chunk_head", "_continuous_usage", "_include_usage", "_is_text_only", "_returns_token_ids",
        "_started_choices",
    )  # fmt: skip

    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices, date: str | None = None):
        super().__init__(body, model, choices, date)
        self._returns_token_ids = body.return_token_ids
        self._include_usage = bool(body.stream_options.include_usage)
        self._continuous_usage = self._include_usage and bool(body.stream_options.continuous_usage_stats)
        # If so, a choice's chunks between its first and its last need nothing but their text and usage.
        self._is_text_only = not body.return_token_ids and self.generation.sampling.logprobs is None
        self._started_choices: dict[int, bytes] = {}  # by index, the template of each one's text chunks
        self._chunk_head = b""  # the start of every chunk; its fingerprint is known only at the first token

    @abstractmethod
    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]: ...

    @abstractmethod
    def _text_choice(self, index: int, text: str) -> dict[str, Any]:
        """Build the choice of a chunk that only adds text."""

    @abstractmethod
    def _first_chunks(self, delta: TokenDelta) -> bytes:
        """Encode a choice's first delta, with the fields that are sent only once for each choice."""

    @abstractmethod
    def _next_chunk(self, delta: TokenDelta) -> bytes: ...

    def _prompt_fields(self) -> dict[str, Any]:
        """Return the top-level fields of the response that describe the prompt."""
        return {}

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        yield encode(self._envelope(self.OBJECT))[:-1] + b',"choices":['
        for index, deltas in enumerate(transcript):
            choice = self._whole_choice(deltas)
            if self._returns_token_ids:
                choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            yield b"," if index else b""
            yield encode(choice)
        yield b'],"usage":' + encode(self.choices.usage(self.choices.num_generated))
        for name, value in self._prompt_fields().items():
            yield b",%b:" % encode(name)
            yield encode(value)
        yield b"}"

    def events(self, deltas: list[TokenDelta]) -> bytes:
        if not self._started_choices:
            self._chunk_head = b'data: %b,"choices":[' % encode(self._envelope(self.CHUNK_OBJECT))[:-1]
        chunks = []
        for delta in deltas:
            if (index := delta.choice.index) in self._started_choices:
                chunks.append(self._next_chunk(delta))
            else:
                text_chunk = self._encode_chunk(self._text_choice(index, JSON_SLOT), _USAGE_SLOTS)
                self._started_choices[index] = as_template(text_chunk)
                chunks.append(self._first_chunks(delta))
        return b"".join(chunks)

    def _text_chunk(self, delta: TokenDelta, text: str) -> bytes:
        """Encode a chunk that only adds text, as nearly all do."""
        template = self._started_choices[delta.choice.index]
        if not self._continuous_usage:
            return template % encode(text)
        prompt, output = self.generation.num_prompt_tokens, delta.num_generated
        return template % (encode(text), prompt, output, prompt + output, self.generation.num_cached_tokens)

    def _chunk(self, choice: dict[str, Any], delta: TokenDelta, extra: bytes = b"") -> bytes:
        """Encode one chunk. `extra` is further top-level JSON members, each preceded by a comma."""
        if self._returns_token_ids:
            choice["token_ids"] = [delta.token.id] if delta.token else []
        return self._encode_chunk(choice, self.choices.usage(delta.num_generated), extra)

    def _encode_chunk(self, choice: dict[str, Any], usage: Usage, extra: bytes = b"") -> bytes:
        if self._include_usage:
            extra += b',"usage":' + encode(usage if self._continuous_usage else None)
        return b"".join((self._chunk_head, encode(choice), b"]", extra, b"}\n\n"))

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n%b" % (encode(error.body()), _DONE)
        if self._include_usage:
            usage = encode(self.choices.usage(self.choices.num_generated))
            return b'%b],"usage":%b}\n\n%b' % (self._chunk_head, usage, _DONE)
        return _DONE

    def _envelope(self, kind: str) -> dict[str, Any]:
        return self._identity() | {"object": kind, "created": self._created}
