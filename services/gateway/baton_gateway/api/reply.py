"""How a route turns steps into its response, and the envelope that chat and completions share."""

import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import msgspec

from baton_gateway.api.choices import Choices, Step
from baton_gateway.api.sampling import SamplingBody
from baton_gateway.errors import ApiError
from baton_gateway.model import ServedModel

_DONE = b"data: [DONE]\n\n"


class Reply(ABC):
    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices):
        self.choices = choices
        self.streamed = body.stream
        self._model = model
        self._created = int(time.time())

    @abstractmethod
    def whole(self, steps: list[Step]) -> dict[str, Any]:
        """The unstreamed response."""

    @abstractmethod
    def events(self, steps: list[Step]) -> bytes:
        """Server-sent events."""

    @abstractmethod
    def last_events(self, error: ApiError | None) -> bytes: ...

    def weight(self, steps: list[Step]) -> int:
        """How many tokens there are to write out."""
        return len(steps)


class ChoicesReply(Reply):
    """One chunk a token."""

    KIND: str
    CHUNK_KIND: str

    def __init__(self, body: SamplingBody, model: ServedModel, choices: Choices):
        super().__init__(body, model, choices)
        self._token_ids = body.return_token_ids
        self._final_usage = bool(body.stream_options.include_usage)
        self._running_usage = self._final_usage and bool(body.stream_options.continuous_usage_stats)

    @abstractmethod
    def _whole_choice(self, steps: list[Step]) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choice(self, step: Step) -> dict[str, Any]: ...

    def whole(self, steps: list[Step]) -> dict[str, Any]:
        by_choice: list[list[Step]] = [[] for _ in self.choices.generation.sequences]
        for step in steps:
            by_choice[step.choice.index].append(step)
        choices = [self._whole_choice(own) for own in by_choice]
        if self._token_ids:
            for choice, own in zip(choices, by_choice, strict=True):
                choice["token_ids"] = [step.token.id for step in own if step.token]
        return self._envelope(self.KIND) | {
            "choices": choices,
            "usage": self.choices.usage(self.choices.generated),
        }

    def events(self, steps: list[Step]) -> bytes:
        parts = []
        for step in steps:
            choice = self._chunk_choice(step)
            if self._token_ids:
                choice["token_ids"] = [step.token.id] if step.token else []
            parts += [self._chunk_head, msgspec.json.encode(choice)]
            if self._running_usage:
                parts += [b'],"usage":', msgspec.json.encode(self.choices.usage(step.generated)), b"}\n\n"]
            else:
                parts.append(b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n")
        return b"".join(parts)

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            return b"data: %b\n\n%b" % (msgspec.json.encode(error.body()), _DONE)
        if self._final_usage:
            usage = msgspec.json.encode(self.choices.usage(self.choices.generated))
            return b'%b],"usage":%b}\n\n%b' % (self._chunk_head, usage, _DONE)
        return _DONE

    @cached_property
    def _chunk_head(self) -> bytes:
        """What every chunk starts with, encoded once."""
        return b"data: " + msgspec.json.encode(self._envelope(self.CHUNK_KIND))[:-1] + b',"choices":['

    def _envelope(self, kind: str) -> dict[str, Any]:
        generation = self.choices.generation
        return {
            "id": generation.request,
            "object": kind,
            "created": self._created,
            "model": self._model.name,
            "system_fingerprint": self._model.system_fingerprint(generation.fingerprint),
        }
