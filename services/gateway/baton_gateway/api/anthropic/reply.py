"""Builds the content blocks of a `/v1/messages` reply, the events that stream them, and its errors."""

from typing import Any

from msgspec.json import encode

from baton_gateway.api.choices import TokenDelta
from baton_gateway.api.event_stream import named_event
from baton_gateway.api.event_template import JSON_SLOT, as_template
from baton_gateway.api.reply import EventsReply
from baton_gateway.api.tools import parse_arguments
from baton_gateway.api.turn import PlannedTurn
from baton_gateway.errors import ApiError
from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has a signature
# For each type of block, the type of the deltas that extend it, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": error.body()["error"] | {"type": kind}}


class MessagesReply(EventsReply):
    __slots__ = (
        "_blocks", "_current", "_delta_template", "_max_tokens", "_shows_thinking", "_stop", "_texts",
    )  # fmt: skip

    def __init__(self, turn: PlannedTurn, max_tokens: int | None, shows_thinking: bool):
        super().__init__(turn)
        self._max_tokens = max_tokens
        self._shows_thinking = shows_thinking
        self._blocks: list[dict[str, Any]] = []
        self._current: dict[str, Any] | None = None
        self._texts: list[str] = []  # of the current block, unless streamed: no event repeats them
        self._delta_template = b""  # of the events that extend the current block
        self._stop: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}

    def opening_events(self) -> bytes:
        self._send({"type": "message_start", "message": self._response() | {"usage": self._usage(0)}})
        return self.events([])

    def keep_alive_events(self) -> bytes:
        self._send({"type": "ping"})
        return self.events([])

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            self._send(anthropic_error(error))
        else:
            # Until the first token, cache hits are unknown, and a failover may change the fingerprint.
            final = {"usage": self._usage(), "system_fingerprint": self._identity()["system_fingerprint"]}
            self._send({"type": "message_delta", "delta": self._stop} | final)
            self._send({"type": "message_stop"})
        return self.events([])

    def _add_delta(self, delta: TokenDelta) -> None:
        for piece in self._parser.push(delta.text, delta.finish, delta.choice.cut_by):
            self._add_piece(piece)
        if delta.finish:
            self._close_block()
            self._stop.update(stop_reason=self._stop_reason(delta), stop_sequence=delta.choice.stop_string)

    def _stop_reason(self, last: TokenDelta) -> str:
        if last.finish == "length":
            return "max_tokens" if last.num_generated == self._max_tokens else "model_context_window_exceeded"
        if last.choice.stop_string is not None:
            return "stop_sequence"
        return "tool_use" if any(block["type"] == "tool_use" for block in self._blocks) else "end_turn"

    def _add_piece(self, piece: Piece) -> None:
        match piece:
            case str():
                if self._current is None or self._current["type"] != "text":
                    self._open_block({"type": "text", "text": ""})
                self._extend_block(piece)
            case Call(name):
                self._close_block()  # first, because the id counts the finished blocks
                call_id = self._call_id(0, len(self._blocks), "toolu_")
                self._open_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case Arguments(text):
                self._extend_block(text)
            case Reasoning(text):
                if self._current is None or self._current["type"] != "thinking":
                    self._open_block({"type": "thinking", "thinking": "", "signature": ""})
                if self._shows_thinking:
                    self._extend_block(text)

    def _open_block(self, block: dict[str, Any]) -> None:
        self._close_block()
        self._current, self._texts = block, []
        self._delta_template = as_template(named_event(self._delta(*_DELTAS[block["type"]], JSON_SLOT)))
        self._send({"type": "content_block_start", "index": len(self._blocks), "content_block": block})

    def _extend_block(self, text: str) -> None:
        if self.streamed:
            self._pending_events.append(self._delta_template % encode(text))
        else:
            self._texts.append(text)

    def _delta(self, kind: str, key: str, text: str) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": {"type": kind, key: text}}

    def _close_block(self) -> None:
        block, text, self._current = self._current, "".join(self._texts), None
        if block is None:
            return
        if block["type"] == "tool_use":
            block["input"] = parse_arguments(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            self._send(self._delta("signature_delta", "signature", _SIGNATURE))
        self._send({"type": "content_block_stop", "index": len(self._blocks)})
        self._blocks.append(block)

    def _response(self) -> dict[str, Any]:
        fields = {"type": "message", "role": "assistant", "content": self._blocks, "usage": self._usage()}
        return self._identity() | fields | self._stop

    def _usage(self, num_generated: int | None = None) -> dict[str, int]:
        """Report usage as Anthropic does: `input_tokens` excludes the cached ones."""
        usage = self.choices.usage(self.choices.num_generated if num_generated is None else num_generated)
        cached = usage.prompt_tokens_details.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
