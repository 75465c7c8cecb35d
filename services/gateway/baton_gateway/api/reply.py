"""How a route turns steps into its response, as chunks of choices or as named events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from baton_gateway.api.call_ids import CallIds
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.fingerprints import with_date
from baton_gateway.api.logprobs import Logprobs
from baton_gateway.api.sampling import NO_SEED, SamplingBody
from baton_gateway.api.transcript import Transcript
from baton_gateway.errors import ApiError
from baton_gateway.model import ServedModel
from baton_gateway.parsers.reader import ReplyParser
from baton_wire.tokens import Token

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class PlannedTurn:
    """What a route that chats needs to write its reply."""

    choices: Choices
    new_parser: Callable[[], ReplyParser]  # one for each choice
    call_ids: CallIds
    date: str | None  # that the chat template was given, unless the request or a flag fixed it


class Reply(ABC):
    LOGPROB_BYTES: int  # that an output token's log-probability, or an alternative, takes while it is written

    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices, date: str | None):
        self._date = date
        self.choices = choices
        self.streamed = body.stream
        self.keeps_output = not body.stream
        self.score_lists = 1  # in which the response gives each prompt's scores
        self._repeats_prompts = body.return_token_ids or choices.generation.score_prompts
        self._model = model
        self._created = int(time.time())
        self._seed = choices.generation.sampling.seed if body.seed in NO_SEED else body.seed
        self._describe = Logprobs(model.tokenizer, by_id=body.return_tokens_as_token_ids)
        self._step_weight = 1 + (choices.generation.sampling.logprobs or 0)

    @abstractmethod
    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        """The unstreamed response, in pieces that are encoded only as they are asked for."""

    @abstractmethod
    def events(self, deltas: list[TokenDelta]) -> bytes:
        """Server-sent events."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> bytes: ...

    def weight(self, deltas: list[TokenDelta]) -> int:
        """How many tokens there are to write out, alternatives included."""
        return len(deltas) * self._step_weight

    def whole_weight(self) -> int:
        """Likewise, for the unstreamed response."""
        generation = self.choices.generation
        prompt_tokens = sum(map(len, generation.prompts)) * generation.n if self._repeats_prompts else 0
        prompt_weight = prompt_tokens * (1 + generation.sampling.prompt_logprobs)
        return prompt_weight + self.choices.num_generated * self._step_weight

    def _identity(self) -> dict[str, Any]:
        """With the request, these fields repeat the answer."""
        generation = self.choices.generation
        return {
            "id": generation.request_id,
            "model": self._model.name,
            "seed": self._seed,
            "system_fingerprint": with_date(
                self._model.system_fingerprint(generation.fingerprint), self._date
            ),
        }


class EventsReply(Reply):
    """One choice. The unstreamed response is what the events would have built."""

    LOGPROB_BYTES = 1400  # the last events repeat them all, several times

    def __init__(self, body: SamplingBody, model: ServedModel, turn: PlannedTurn):
        super().__init__(body, model, turn.choices, turn.date)
        self._parser = turn.new_parser()
        self._call_ids = turn.call_ids
        self._unsent: list[bytes] = []
        self.keeps_output = True

    @abstractmethod
    def _take(self, delta: TokenDelta) -> None: ...

    @abstractmethod
    def _response(self) -> dict[str, Any]: ...

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        for deltas in transcript:
            self.events(deltas)
        yield encode(self._response())

    def events(self, deltas: list[TokenDelta]) -> bytes:
        for delta in deltas:
            self._take(delta)
        events, self._unsent = self._unsent, []
        return b"".join(events)

    def _send(self, event: dict[str, Any]) -> None:
        if self.streamed:
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)))


class ChoicesReply(Reply):
    """One chunk a token."""

    KIND: str
    CHUNK_KIND: str

    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices, date: str | None = None):
        super().__init__(body, model, choices, date)
        self._token_ids = body.return_token_ids
        self._final_usage = bool(body.stream_options.include_usage)
        self._running_usage = self._final_usage and bool(body.stream_options.continuous_usage_stats)
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._chunk_head = b""  # what every chunk starts with; the first token settles its fingerprint

    @abstractmethod
    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choice(self, delta: TokenDelta) -> dict[str, Any]: ...

    @abstractmethod
    def _first_chunks(self, delta: TokenDelta) -> bytes:
        """A choice's first step, with what is said of the choice only once."""

    def _about_prompt(self) -> dict[str, Any]:
        """What the response says of the prompt outside its choices."""
        return {}

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        yield encode(self._envelope(self.KIND))[:-1] + b',"choices":['
        for index, deltas in enumerate(transcript):
            ids = (
                {"token_ids": [delta.token.id for delta in deltas if delta.token]} if self._token_ids else {}
            )
            yield b"," if index else b""
            yield encode(self._whole_choice(deltas) | ids)
        yield b'],"usage":' + encode(self.choices.usage(self.choices.num_generated))
        for name, value in self._about_prompt().items():
            yield b",%b:" % encode(name)
            yield encode(value)
        yield b"}"

    def events(self, deltas: list[TokenDelta]) -> bytes:
        if not self._begun:
            self._chunk_head = b'data: %b,"choices":[' % encode(self._envelope(self.CHUNK_KIND))[:-1]
        chunks = []
        for delta in deltas:
            if delta.choice.index in self._begun:
                chunks.append(self._chunk(self._chunk_choice(delta), delta.token, delta.num_generated))
            else:
                chunks.append(self._first_chunks(delta))
                self._begun.add(delta.choice.index)
        return b"".join(chunks)

    def _chunk(
        self, choice: dict[str, Any], token: Token | None, num_generated: int, more: bytes = b""
    ) -> bytes:
        """`more` holds further members of the chunk, each after a comma."""
        if self._token_ids:
            choice["token_ids"] = [token.id] if token else []
        if self._final_usage:
            more += b',"usage":' + encode(self.choices.usage(num_generated) if self._running_usage else None)
        return b"".join((self._chunk_head, encode(choice), b"]", more, b"}\n\n"))

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n%b" % (encode(error.body()), _DONE)
        if self._final_usage:
            usage = encode(self.choices.usage(self.choices.num_generated))
            return b'%b],"usage":%b}\n\n%b' % (self._chunk_head, usage, _DONE)
        return _DONE

    def _envelope(self, kind: str) -> dict[str, Any]:
        return self._identity() | {"object": kind, "created": self._created}
