"""Turns the parts of a message into text, in every chat API. An image becomes a mark in that text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.vision import Vision
from baton_gateway.notices import warn_once
from baton_gateway.text.image_marks import join_parts, marks_in

# What the model is told of a part whose type has one of these words in it.
_MEDIA = {
    "image": "An image", "screenshot": "An image", "audio": "Audio", "video": "A video", "file": "A file",
    "document": "A document",
}  # fmt: skip
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None  # OpenAI's: a string in /v1/responses, and an object with a `url` in chat
    detail: Any = None
    source: Any = None  # Anthropic's
    image: Any = None  # these two are transformers'
    url: Any = None


Content = str | list[ContentPart | str] | None


def index_of_question(roles: Sequence[str]) -> int | None:
    """Find the user's message that the reply answers, unless a tool's result came with it or after it.

    Only that message is refused for holding what the model cannot read. An agent cannot take a file out of
    its history or out of a tool's result, so refusing those would end its run for good.
    """
    last = max((index for index, role in enumerate(roles) if role in ("user", "tool")), default=None)
    return None if last is None or "tool" in roles[max(last - 1, 0) : last + 1] else last


def image_url_of(part: ContentPart) -> str | None:
    """Return the URL or the base64 of an image part, wherever its API puts that."""
    if part.type not in _IMAGE_TYPES:
        return None
    given, detail = part.image_url or part.source or part.image or part.url, part.detail
    if isinstance(given, dict):
        detail, given = given.get("detail"), given.get("url") or given.get("data")
    if detail == "low":
        warn_once("An image's detail has no effect. --mm-processor-kwargs can make all images smaller.")
    return given if isinstance(given, str) else None


@dataclass(frozen=True)
class Media:
    """Decides what becomes of the parts of a message that are not text."""

    images: ImageCollector | None = None  # None if the model reads only text
    may_omit: bool = True  # a part that the model cannot read becomes a note, instead of an error

    @classmethod
    def for_model(cls, vision: Vision | None) -> Self:
        return cls(ImageCollector(vision) if vision else None)

    def refusing(self, is_refusing: bool = True) -> Self:
        return self if self.may_omit != is_refusing else replace(self, may_omit=not is_refusing)

    def error(self, kind: str, param: str) -> ApiError:
        if self.images and kind in _IMAGE_TYPES:
            return invalid(param, f"{param} has no URL or base64, and Baton stores no files. Send the image.")
        takes = "text and images" if self.images else "text"
        return invalid(
            param, f"This model takes {takes} only, and {param} is of type {quoted(kind)}. Leave it out."
        )

    def in_place_of(self, part: ContentPart, param: str) -> str:
        """Return the mark or the note that stands for a part that is not text, or refuse the part."""
        if self.images and (url := image_url_of(part)) is not None:
            return self.images.add(url, param)
        name = next((_MEDIA[word] for word in part.type.split("_") if word in _MEDIA), None)
        if not (name and self.may_omit):
            raise self.error(part.type, param)
        reason = "cannot read it" if self.images else "reads only text"
        warn_once(f"{name} was left out of a conversation, and the model was told that it {reason}.")
        return f"[{name} was left out here, because this model {reason}.]"


def text_of(content: Content, param: str, media: Media) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = part if isinstance(part, str) else part.refusal if part.type == "refusal" else part.text
        if isinstance(part, ContentPart) and (text is None or not part.type.endswith(("text", "refusal"))):
            text = media.in_place_of(part, f"{param}[{index}]")
        texts.append(text or "")
    return join_parts(texts)


def result_text(result: Any, param: str, media: Media) -> str:
    """Write the result of a provider's built-in tool as JSON, without encrypted fields. Its images follow."""
    marks = []

    def readable(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(readable, value))
        if not isinstance(value, dict):
            return value
        if value.get("type") not in (*_IMAGE_TYPES, "base64"):
            return {key: readable(item) for key, item in value.items() if not key.startswith("encrypted_")}
        kind = "document" if value["type"] == "base64" else "image"
        where = value.get("image_url") or value.get("source") or value.get("url")
        if not marks_in(text := media.in_place_of(ContentPart(kind, image_url=where), param)):
            return text
        marks.append(text)
        return "[The image follows.]"

    written = readable(result)
    return (written if isinstance(written, str) else msgspec.json.encode(written).decode()) + "".join(marks)
