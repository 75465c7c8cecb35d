"""Turns the parts of a message into text, in every chat API. The model reads nothing else."""

from collections.abc import Sequence
from typing import Any

import msgspec

from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.notices import warn_once

# What the model is told of a part whose type has one of these words in it.
_MEDIA = {
    "image": "An image", "screenshot": "An image", "audio": "Audio", "video": "A video", "file": "A file",
    "document": "A document",
}  # fmt: skip


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[Part | str] | None


def not_text_error(param: str, kind: str) -> ApiError:
    return invalid(param, f"Baton takes text only, and {param} is of type {quoted(kind)}. Leave it out.")


def index_of_question(roles: Sequence[str]) -> int | None:
    """Find the user's message that the reply answers, unless a tool's result came with it or after it.

    Only that message is refused for holding an image. An agent cannot take one out of its history or out of
    a tool's result, so refusing those would end its run for good.
    """
    last = max((index for index, role in enumerate(roles) if role in ("user", "tool")), default=None)
    return None if last is None or "tool" in roles[max(last - 1, 0) : last + 1] else last


def _media_note(kind: str) -> str | None:
    name = next((_MEDIA[word] for word in kind.split("_") if word in _MEDIA), None)
    if name:
        warn_once(f"{name} was left out of a conversation, and the model was told: Baton takes text only.")
    return name and f"[{name} was left out here, because this model reads only text.]"


def in_place_of(kind: str, param: str, *, omit_media: bool) -> str:
    """Return the note that stands for a part that is not text, or refuse the part."""
    if not (note := omit_media and _media_note(kind)):
        raise not_text_error(param, kind)
    return note


def text_of(content: Content, param: str, *, omit_media: bool = False) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = part if isinstance(part, str) else part.refusal if part.type == "refusal" else part.text
        if isinstance(part, Part) and (text is None or not part.type.endswith(("text", "refusal"))):
            text = in_place_of(part.type, f"{param}[{index}]", omit_media=omit_media)
        texts.append(text or "")
    return "\n".join(texts)


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("image", "input_image", "computer_screenshot", "base64"):
        return _media_note("document" if value["type"] == "base64" else "image")
    return {key: _readable(item) for key, item in value.items() if not key.startswith("encrypted_")}


def result_text(result: Any) -> str:
    """Write the result of a provider's built-in tool as JSON, without its images and encrypted fields."""
    readable = _readable(result)
    return readable if isinstance(readable, str) else msgspec.json.encode(readable).decode()
