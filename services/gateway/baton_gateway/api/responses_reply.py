"""The output items of `/v1/responses`, and the events that build them up."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from baton_gateway.api.chat import new_call_id
from baton_gateway.api.choices import Choices, Step, logprob_entry
from baton_gateway.api.reply import Reply
from baton_gateway.api.sampling import SamplingBody
from baton_gateway.errors import ApiError
from baton_gateway.model import ServedModel
from baton_gateway.parsers.pieces import Parser, Piece, Reasoning, ToolCall
from baton_gateway.parsers.reasoning import ReasoningParser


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


class ResponsesReply(Reply):
    """The unstreamed response is the one that the last event would carry."""

    def __init__(
        self, body: SamplingBody, model: ServedModel, choices: Choices, parser: Parser, echoed: dict[str, Any]
    ):
        super().__init__(body, model, choices)
        self._parser = parser
        self._echoed = echoed
        self._status = "in_progress"
        self._output: list[dict[str, Any]] = []
        self._open: _TextItem | None = None
        self._logprobs: list[dict[str, Any]] = []  # of tokens whose text has not been given out yet
        self._reasoning_tokens = 0
        self._events: list[bytes] = []
        self._sent = 0
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())

    def whole(self, steps: list[Step]) -> dict[str, Any]:
        self.events(steps)
        return self._response()

    def events(self, steps: list[Step]) -> bytes:
        for step in steps:
            self._take(step)
        events, self._events = self._events, []
        return b"".join(events)

    def last_events(self, error: ApiError | None) -> bytes:
        failure = {}
        if error:
            self._close("incomplete")
            self._status = "failed"
            failure = {"error": {"code": "server_error", "message": error.message}}
        self._emit(self._status, response=self._response() | failure)
        return self.events([])

    def _take(self, step: Step) -> None:
        was_reasoning = self._is_reasoning()
        pieces = self._parser.push(step.text)
        if was_reasoning or self._is_reasoning():
            self._reasoning_tokens += 1
        elif step.token and step.token.logprob is not None:
            self._logprobs.append(logprob_entry(self._model.tokenizer, step.token))
        for piece in pieces + (self._parser.flush() if step.finish else []):
            self._add(piece)
        if step.finish:
            self._status = "completed" if step.finish == "stop" else "incomplete"
            if self._open is None and not self._output:
                self._begin(is_reasoning=False)
            self._close(self._status)

    def _is_reasoning(self) -> bool:
        return isinstance(self._parser, ReasoningParser) and self._parser.thinking == "open"

    def _add(self, piece: Piece) -> None:
        if isinstance(piece, ToolCall):
            self._close("completed")
            self._add_call(piece)
            return
        is_reasoning = isinstance(piece, Reasoning)
        item = self._open
        if item is None or item.is_reasoning != is_reasoning:
            self._close("completed")
            item = self._begin(is_reasoning)
        text = piece if isinstance(piece, str) else piece.text
        item.texts.append(text)
        if is_reasoning:
            self._emit("reasoning_text.delta", **self._place(item), delta=text)
        else:
            self._emit("output_text.delta", **self._place(item), delta=text, logprobs=self._logprobs)
            item.logprobs += self._logprobs
            self._logprobs = []

    def _add_call(self, call: ToolCall) -> None:
        item = {
            "id": f"fc_{secrets.token_hex(12)}",
            "type": "function_call",
            "call_id": new_call_id(),
            "name": call.name,
        }
        place = {"item_id": item["id"], "output_index": len(self._output)}
        self._emit(
            "output_item.added",
            output_index=len(self._output),
            item=item | {"arguments": "", "status": "in_progress"},
        )
        self._emit("function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._finish_item(item | {"arguments": call.arguments, "status": "completed"})
        self._logprobs = []

    def _begin(self, is_reasoning: bool) -> _TextItem:
        item = self._open = _TextItem(
            is_reasoning, f"{'rs' if is_reasoning else 'msg'}_{secrets.token_hex(12)}"
        )
        self._emit("output_item.added", output_index=len(self._output), item=item.item("in_progress", []))
        self._emit("content_part.added", **self._place(item), part=item.part())
        return item

    def _close(self, status: str) -> None:
        item, self._open = self._open, None
        if item is None:
            return
        part = item.part()
        logprobs = {} if item.is_reasoning else {"logprobs": item.logprobs}
        self._emit(f"{item.kind}.done", **self._place(item), text=part["text"], **logprobs)
        self._emit("content_part.done", **self._place(item), part=part)
        self._finish_item(item.item(status, [part]))

    def _finish_item(self, item: dict[str, Any]) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _place(self, item: _TextItem) -> dict[str, Any]:
        return {"item_id": item.id, "output_index": len(self._output), "content_index": 0}

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.streamed:
            event = {"type": f"response.{kind}", "sequence_number": self._sent, **fields}
            self._events.append(
                b"event: response.%b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode(event))
            )
            self._sent += 1

    def _response(self) -> dict[str, Any]:
        generation = self.choices.generation
        running = self._status == "in_progress"
        return self._echoed | {
            "id": generation.request,
            "object": "response",
            "created_at": self._created,
            "model": self._model.name,
            "system_fingerprint": None if running else self._model.system_fingerprint(generation.fingerprint),
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "store": False,
            "truncation": "disabled",
            "usage": None if running else self._usage(),
        }

    def _usage(self) -> dict[str, Any]:
        usage = self.choices.usage(self.choices.generated)
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
