"""Builds the output items of a `/v1/responses` reply, and the events that stream them."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode

from baton_gateway.api.choices import TokenDelta
from baton_gateway.api.event_stream import named_event
from baton_gateway.api.event_template import INTEGER_SLOT, JSON_SLOT, as_template
from baton_gateway.api.openai.responses_tools import ClientTool
from baton_gateway.api.reply import EventsReply
from baton_gateway.api.tools import custom_input
from baton_gateway.api.turn import PlannedTurn
from baton_gateway.errors import ApiError, StreamedRefusal
from baton_gateway.parsers.pieces import Call, Piece, Reasoning


@dataclass(slots=True)
class _TextItem:
    """A message item or a reasoning item that is still being generated."""

    is_reasoning: bool
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "reasoning_text" if self.is_reasoning else "output_text"

    def part(self) -> dict[str, Any]:
        part = {"type": self.kind, "text": "".join(self.texts)}
        return part if self.is_reasoning else part | {"annotations": [], "logprobs": self.logprobs}

    def item(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"id": self.id, "status": status, "content": content}
        if self.is_reasoning:
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def streamed_so_far(self) -> dict[str, Any]:
        return self.item("in_progress", [self.part()])


@dataclass(slots=True)
class _CallItem:
    tool: ClientTool
    id: str
    call_id: str
    texts: list[str] = field(default_factory=list)

    def text(self) -> str:
        written = "".join(self.texts)
        return custom_input(written) if self.tool.is_custom else written

    def item(self, status: str) -> dict[str, Any]:
        tool = self.tool
        return {
            "id": self.id,
            "type": "custom_tool_call" if tool.is_custom else "function_call",
            "status": status,
            "call_id": self.call_id,
            "name": tool.name,
            "input" if tool.is_custom else "arguments": self.text(),
        } | ({"namespace": tool.namespace} if tool.namespace else {})

    def streamed_so_far(self) -> dict[str, Any]:
        return self.item("in_progress") | ({"input": ""} if self.tool.is_custom else {})


def _event(kind: str, number: int, **fields: Any) -> dict[str, Any]:
    return {"type": f"response.{kind}", "sequence_number": number, **fields}


def failed_stream(error: ApiError, response_id: str, model: str, echoed: dict[str, Any]) -> StreamedRefusal:
    """Refuse a request with the events of a response that has failed before its first token."""
    identity = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model}
    created = echoed | identity | {"status": "in_progress", "output": [], "error": None}
    failed = created | {"status": "failed", "error": {"code": error.code, "message": error.message}}
    events = (
        named_event(_event(kind, number, response=response))
        for number, (kind, response) in enumerate([("created", created), ("failed", failed)])
    )
    return StreamedRefusal(error, b"".join(events))


class ResponsesReply(EventsReply):
    __slots__ = (
        "_address", "_client_tools", "_current", "_delta_template", "_echoed", "_num_events", "_output",
        "_pending_logprobs", "_reasoning_tokens", "_status",
    )  # fmt: skip

    def __init__(self, turn: PlannedTurn, client_tools: dict[str, ClientTool], echoed: dict[str, Any]):
        super().__init__(turn)
        self._client_tools = client_tools
        sampling = self.generation.sampling
        self._echoed = echoed | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        self._status = "in_progress"
        self._output: list[dict[str, Any]] = []
        self._current: _TextItem | _CallItem | None = None
        self._address: dict[str, Any] = {}  # the fields by which events refer to the current item
        self._delta_template = b""  # of the events that add text to it
        self._pending_logprobs: list[dict[str, Any]] = []  # of tokens whose text the parser still holds
        self._reasoning_tokens = 0
        self._num_events = 0

    def opening_events(self) -> bytes:
        self._emit("created", response=self._response())
        return self.keep_alive_events()

    def keep_alive_events(self) -> bytes:
        # A client may take this for its copy of the response, so the item that is being written is in it.
        unfinished = [self._current.streamed_so_far()] if self._current else []
        self._emit("in_progress", response=self._response() | {"output": self._output + unfinished})
        return self.events([])

    def last_events(self, error: ApiError | None) -> bytes:
        failure = {}
        if error:
            for piece in self._parser.push("", "length"):  # closes the arguments of a call that is under way
                self._add_piece(piece)
            self._close_item("incomplete")
            self._status = "failed"
            failure = {"error": {"code": "server_error", "message": error.message}}
        self._emit(self._status, response=self._response() | failure)
        return self.events([])

    def _add_delta(self, delta: TokenDelta) -> None:
        was_thinking = self._parser.thinking
        pieces = self._parser.push(delta.text, delta.finish, delta.choice.cut_by)
        if was_thinking or self._parser.thinking:
            self._reasoning_tokens += 1
        elif delta.token and delta.token.logprob is not None:
            self._pending_logprobs.append(self._formatter.chat_entry(delta.token))
        for piece in pieces:
            self._add_piece(piece)
        if delta.finish:
            self._status = "completed" if delta.finish == "stop" else "incomplete"
            if self._current is None and not self._output:
                self._open_text(is_reasoning=False)
            self._close_item(self._status)

    def _add_piece(self, piece: Piece) -> None:
        if isinstance(piece, str):
            self._add_text(piece, is_reasoning=False)
        elif isinstance(piece, Reasoning):
            self._add_text(piece.text, is_reasoning=True)
        elif isinstance(piece, Call):
            self._close_item("completed")
            tool = self._client_tools.get(piece.name, ClientTool(piece.name))
            item_id = f"{'ctc' if tool.is_custom else 'fc'}_{secrets.token_hex(12)}"
            self._current = _CallItem(tool, item_id, self._call_id(0, len(self._output)))
            self._announce(self._current.item("in_progress"))
        else:
            call = self._current
            assert isinstance(call, _CallItem)
            call.texts.append(piece.text)
            self._pending_logprobs = []
            if not call.tool.is_custom:
                self._emit("function_call_arguments.delta", **self._address, delta=piece.text)

    def _add_text(self, text: str, is_reasoning: bool) -> None:
        item = self._current
        if not isinstance(item, _TextItem) or item.is_reasoning != is_reasoning:
            self._close_item("completed")
            item = self._open_text(is_reasoning)
        item.texts.append(text)
        if self._pending_logprobs and not is_reasoning:
            self._emit("output_text.delta", **self._address, delta=text, logprobs=self._pending_logprobs)
            item.logprobs += self._pending_logprobs
            self._pending_logprobs = []
        elif self.streamed:
            self._pending_events.append(self._delta_template % (self._num_events, encode(text)))
            self._num_events += 1

    def _open_text(self, is_reasoning: bool) -> _TextItem:
        item_id = f"{'rs' if is_reasoning else 'msg'}_{secrets.token_hex(12)}"
        item = self._current = _TextItem(is_reasoning, item_id)
        self._announce(item.item("in_progress", []), content_index=0)
        self._emit("content_part.added", **self._address, part=item.part())
        fields = {"delta": JSON_SLOT} if is_reasoning else {"delta": JSON_SLOT, "logprobs": []}
        delta = _event(f"{item.kind}.delta", INTEGER_SLOT, **self._address, **fields)
        self._delta_template = as_template(named_event(delta))
        return item

    def _announce(self, item: dict[str, Any], **extra: int) -> None:
        self._address = {"item_id": item["id"], "output_index": len(self._output), **extra}
        self._emit("output_item.added", output_index=len(self._output), item=item)

    def _close_item(self, status: str) -> None:
        item, self._current = self._current, None
        if item is None:
            return
        if isinstance(item, _TextItem):
            part = item.part()
            logprobs = {} if item.is_reasoning else {"logprobs": item.logprobs}
            self._emit(f"{item.kind}.done", **self._address, text=part["text"], **logprobs)
            self._emit("content_part.done", **self._address, part=part)
            finished = item.item(status, [part])
        else:
            finished, text = item.item(status), item.text()
            if item.tool.is_custom:  # the model wrote its input inside JSON, so it is known only now
                self._emit("custom_tool_call_input.delta", **self._address, delta=text)
                self._emit("custom_tool_call_input.done", **self._address, input=text)
            else:
                name = item.tool.name
                self._emit("function_call_arguments.done", **self._address, name=name, arguments=text)
        self._emit("output_item.done", output_index=len(self._output), item=finished)
        self._output.append(finished)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._send(_event(kind, self._num_events, **fields))
        self._num_events += 1

    def _response(self) -> dict[str, Any]:
        is_running = self._status == "in_progress"
        identity = self._identity() | ({"system_fingerprint": None} if is_running else {})
        return {
            **self._echoed,
            **identity,
            "object": "response",
            "created_at": self._created,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "store": False,
            "truncation": "disabled",
            "usage": None if is_running else self._usage(),
        }

    def _usage(self) -> dict[str, Any]:
        usage = self.choices.usage(self.choices.num_generated)
        cached = usage.prompt_tokens_details.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
