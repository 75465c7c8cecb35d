"""The output items of `/v1/responses`, and the events that build them up."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from baton_gateway.api.choices import TokenDelta
from baton_gateway.api.messages import arguments_of
from baton_gateway.api.openai.responses_tools import CUSTOM_KEY, Callee
from baton_gateway.api.reply import EventsReply, PlannedTurn
from baton_gateway.api.sampling import SamplingBody
from baton_gateway.errors import ApiError
from baton_gateway.model import ServedModel
from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning


@dataclass
class _TextItem:
    """A message, or reasoning, that is still being written."""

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
        own = (
            {"type": "reasoning", "summary": []}
            if self.is_reasoning
            else {"type": "message", "role": "assistant"}
        )
        return {"id": self.id, "status": status, "content": content, **own}


@dataclass
class _CallItem:
    callee: Callee
    id: str
    call_id: str
    texts: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return "input" if self.callee.is_custom else "arguments"

    def text(self) -> str:
        written = "".join(self.texts)
        text = arguments_of(written).get(CUSTOM_KEY) if self.callee.is_custom else None
        return text if isinstance(text, str) else written

    def item(self, status: str) -> dict[str, Any]:
        callee = self.callee
        return {
            "id": self.id,
            "type": "custom_tool_call" if callee.is_custom else "function_call",
            "status": status,
            "call_id": self.call_id,
            "name": callee.name,
            self.key: self.text(),
        } | ({"namespace": callee.namespace} if callee.namespace else {})


class ResponsesReply(EventsReply):
    def __init__(
        self,
        body: SamplingBody,
        model: ServedModel,
        turn: PlannedTurn,
        callees: dict[str, Callee],
        echoed: dict[str, Any],
    ):
        super().__init__(body, model, turn)
        self._callees = callees
        self._echoed = echoed
        self._status = "in_progress"
        self._output: list[dict[str, Any]] = []
        self._open: _TextItem | _CallItem | None = None
        self._place: dict[str, Any] = {}  # how events name the item that was opened last
        self._logprobs: list[dict[str, Any]] = []  # of tokens whose text has not been given out yet
        self._reasoning_tokens = 0
        self._sent = 0
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())

    def last_events(self, error: ApiError | None) -> bytes:
        failure = {}
        if error:
            self._close("incomplete")
            self._status = "failed"
            failure = {"error": {"code": "server_error", "message": error.message}}
        self._emit(self._status, response=self._response() | failure)
        return self.events([])

    def _take(self, delta: TokenDelta) -> None:
        was_thinking = self._parser.thinking
        pieces = self._parser.push(delta.text, last=bool(delta.finish), cut=delta.finish == "length")
        if was_thinking or self._parser.thinking:
            self._reasoning_tokens += 1
        elif delta.token and delta.token.logprob is not None:
            self._logprobs.append(self._describe.entry(delta.token))
        for piece in pieces:
            self._add(piece)
        if delta.finish:
            self._status = "completed" if delta.finish == "stop" else "incomplete"
            if self._open is None and not self._output:
                self._begin(is_reasoning=False)
            self._close(self._status)

    def _add(self, piece: Piece) -> None:
        if isinstance(piece, Call):
            self._close("completed")
            callee = self._callees.get(piece.name, Callee(piece.name))
            item_id = f"{'ctc' if callee.is_custom else 'fc'}_{secrets.token_hex(12)}"
            self._open = _CallItem(callee, item_id, self._call_ids.of(0, len(self._output)))
            self._place = {"item_id": self._open.id, "output_index": len(self._output)}
            self._emit(
                "output_item.added", output_index=len(self._output), item=self._open.item("in_progress")
            )
        elif isinstance(piece, Arguments):
            call = self._open
            assert isinstance(call, _CallItem)
            call.texts.append(piece.text)
            self._logprobs = []
            if not call.callee.is_custom:
                self._emit("function_call_arguments.delta", **self._place, delta=piece.text)
        else:
            self._add_text(piece)

    def _add_text(self, piece: str | Reasoning) -> None:
        is_reasoning = isinstance(piece, Reasoning)
        item = self._open
        if not isinstance(item, _TextItem) or item.is_reasoning != is_reasoning:
            self._close("completed")
            item = self._begin(is_reasoning)
        text = piece if isinstance(piece, str) else piece.text
        item.texts.append(text)
        if is_reasoning:
            self._emit("reasoning_text.delta", **self._place, delta=text)
        else:
            self._emit("output_text.delta", **self._place, delta=text, logprobs=self._logprobs)
            item.logprobs += self._logprobs
            self._logprobs = []

    def _begin(self, is_reasoning: bool) -> _TextItem:
        item = self._open = _TextItem(
            is_reasoning, f"{'rs' if is_reasoning else 'msg'}_{secrets.token_hex(12)}"
        )
        self._place = {"item_id": item.id, "output_index": len(self._output), "content_index": 0}
        self._emit("output_item.added", output_index=len(self._output), item=item.item("in_progress", []))
        self._emit("content_part.added", **self._place, part=item.part())
        return item

    def _close(self, status: str) -> None:
        item, self._open = self._open, None
        if isinstance(item, _TextItem):
            self._close_text(item, status)
        elif item is not None:
            self._close_call(item, status)

    def _close_call(self, call: _CallItem, status: str) -> None:
        if call.callee.is_custom:  # the model wrote it inside JSON, so it is known only now
            self._emit("custom_tool_call_input.delta", **self._place, delta=call.text())
            self._emit("custom_tool_call_input.done", **self._place, input=call.text())
        else:
            self._emit(
                "function_call_arguments.done",
                **self._place,
                name=call.callee.name,
                arguments=call.text(),
            )
        self._finish_item(call.item(status))

    def _close_text(self, item: _TextItem, status: str) -> None:
        part = item.part()
        logprobs = {} if item.is_reasoning else {"logprobs": item.logprobs}
        self._emit(f"{item.kind}.done", **self._place, text=part["text"], **logprobs)
        self._emit("content_part.done", **self._place, part=part)
        self._finish_item(item.item(status, [part]))

    def _finish_item(self, item: dict[str, Any]) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._send({"type": f"response.{kind}", "sequence_number": self._sent, **fields})
        self._sent += 1

    def _response(self) -> dict[str, Any]:
        running = self._status == "in_progress"
        identity = self._identity() | ({"system_fingerprint": None} if running else {})
        return (
            self._echoed
            | identity
            | {
                "object": "response",
                "created_at": self._created,
                "status": self._status,
                "error": None,
                "incomplete_details": {"reason": "max_output_tokens"}
                if self._status == "incomplete"
                else None,
                "output": self._output,
                "store": False,
                "truncation": "disabled",
                "usage": None if running else self._usage(),
            }
        )

    def _usage(self) -> dict[str, Any]:
        usage = self.choices.usage(self.choices.num_generated)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.prompt_tokens_details.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
