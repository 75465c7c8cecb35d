"""Llama 3: a reply that is nothing but `{"name": "f", "parameters": {...}}`, or several of those."""

import json
import re

from baton_gateway.parsers.pieces import Piece
from baton_gateway.parsers.tools import Schemas, ToolFormat, read_json_call

_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("name", "type", "parameters", "arguments")
_DECODER = json.JSONDecoder()


class BareCalls:
    """With no tags to go by, an object is a call only if it names a tool that was offered."""

    def __init__(self, schemas: Schemas):
        self._schemas = schemas
        self._held = ""
        self._after_call = False
        self._is_content = False

    def push(self, text: str) -> list[Piece]:
        if self._is_content:
            return [text] if text else []
        pieces: list[Piece] = []
        self._held += text
        while start := self._start():
            key = _FIRST_KEY.match(start)
            if start[0] == "{" and (key is None or key[1] in _CALL_KEYS):
                end = self._end_of_object(start) if "}" in text else None
                if end is None:
                    break
                call = read_json_call(start[:end])
                if call and call.name in self._schemas:
                    pieces.append(call)
                    self._held, self._after_call = start[end:], True
                    continue
            self._is_content = True
            return pieces + self.flush()
        return pieces

    def flush(self) -> list[Piece]:
        rest = self._start() if self._after_call else self._held
        self._held = ""
        return [rest] if rest else []

    def _start(self) -> str:
        return self._held.lstrip("; \t\r\n" if self._after_call else None)

    @staticmethod
    def _end_of_object(text: str) -> int | None:
        try:
            return _DECODER.raw_decode(text)[1]
        except (ValueError, RecursionError):
            return None


FORMAT = ToolFormat(sign="ipython", markers=(), parser=BareCalls, arguments_key="parameters")
