"""Reads the lines of a batch file, and builds the row of results for each."""

import contextlib
import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from baton_config.settings import StartupError


class BatchRequest(msgspec.Struct):
    custom_id: str
    url: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/decisions",
        "/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score",
    ]  # fmt: skip
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


class _CustomId(msgspec.Struct):
    custom_id: Any = None


class _RequestBody(msgspec.Struct):
    model: Any = None
    stream: bool | None = None


@dataclass(frozen=True)
class BatchLine:
    number: int
    text: str
    occurrence: int  # among equal lines, counted from 1
    custom_id: Any
    request: BatchRequest | str  # or what is wrong with it

    @cached_property
    def id(self) -> str:
        """The id of this line's row. It hashes the text, so a resumed run finds it if the line has moved."""
        return self.id_with_model("")

    def id_with_model(self, model_name: str) -> str:
        key = hashlib.sha256(ascii((model_name, self.text, isinstance(self.request, str))).encode()).digest()
        return f"batch_req_{hashlib.sha256(b'%b%d' % (key, self.occurrence)).hexdigest()[:24]}"

    def invalid_row(self, problem: str) -> dict[str, Any]:
        error = {"code": "invalid_line", "message": f"Line {self.number}: {problem}"}
        return {"id": self.id, "custom_id": self.custom_id, "response": None, "error": error}

    def response_row(self, status: int, request_id: str | None, body: bytes) -> dict[str, Any]:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        error = None
        if status != 200:
            error = {key: json.loads(body)["error"][key] for key in ("code", "message")}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def _read_line(text: str) -> tuple[Any, BatchRequest | str]:
    custom_id = None
    try:
        data = text.encode()
        custom_id = msgspec.json.decode(data, type=_CustomId).custom_id
        request = msgspec.json.decode(data, type=BatchRequest)
    except UnicodeEncodeError:
        return None, "it is not UTF-8 text. Save the file as UTF-8."
    except (msgspec.DecodeError, RecursionError) as error:
        return custom_id, f"{error}."
    try:
        streams = msgspec.json.decode(request.body, type=_RequestBody).stream
    except msgspec.DecodeError as error:
        return custom_id, f"its body is wrong: {error}."
    return custom_id, "a batch cannot stream. Leave out `stream`." if streams else request


def read_lines(path: Path) -> list[BatchLine]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")  # a bad byte spoils only its line
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    lines: list[BatchLine] = []
    line_of: dict[str, int] = {}
    repeats: Counter[tuple[str, bool]] = Counter()
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (line := line.lstrip("\ufeff").strip()):  # concatenated files each have a BOM
            continue
        custom_id, request = _read_line(line)
        if isinstance(request, BatchRequest) and (first := line_of.setdefault(custom_id, number)) != number:
            request = f"line {first} has the same custom_id."
        repeats[key := (line, isinstance(request, str))] += 1
        lines.append(BatchLine(number, line, repeats[key], custom_id, request))
    if not lines:
        raise StartupError(f"{path} has no requests. It should have one JSON object on each line.")
    return lines


def model_as_spelt(model: str, lines: list[BatchLine]) -> str:
    """Return MODEL as the requests spell its path, since the server knows it by that spelling alone."""
    bodies = (line.request.body for line in lines if isinstance(line.request, BatchRequest))
    names = (msgspec.json.decode(body, type=_RequestBody).model for body in bodies)
    for name in dict.fromkeys(name for name in names if name and isinstance(name, str)):
        with contextlib.suppress(OSError, ValueError):
            if Path(name).samefile(model):
                return name
    return model
