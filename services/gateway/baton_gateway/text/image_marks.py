"""Marks the places of images in the text of messages, so that every repair of a chat can treat it as text.

The mark of a request's n-th image is the n-th UTF-16 surrogate. No client can forge one, because a lone
surrogate is not valid JSON or UTF-8.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

MAX_MARKS = 2048
_FIRST = 0xD800
_MARK = re.compile(f"([{chr(_FIRST)}-{chr(_FIRST + MAX_MARKS - 1)}])")


class Placeholder(NamedTuple):
    """What a chat template prints for an image."""

    token: str  # which the image's own tokens replace
    before: str = ""
    after: str = ""


def mark(index: int) -> str:
    return chr(_FIRST + index)


def marks_in(text: str) -> list[str]:
    return [] if text.isascii() else _MARK.findall(text)


def indices_in(text: str) -> list[int]:
    return [ord(each) - _FIRST for each in marks_in(text)]


def replace_marks(text: str, replacement: Callable[[int], str]) -> str:
    """Replace each mark by what `replacement` gives for its image's index."""
    return _MARK.sub(lambda found: replacement(ord(found[0]) - _FIRST), text)


def map_texts(text: str, change: Callable[[str], str]) -> str:
    """Change each stretch of text between the marks on its own."""
    pieces = [text] if text.isascii() else _MARK.split(text)
    pieces[::2] = map(change, pieces[::2])
    return "".join(pieces)


def join_parts(parts: Iterable[str]) -> str:
    """Join a message's parts with line breaks. An image gets none: the chat template decides its spacing."""
    pieces: list[str] = []
    for part in parts:
        if pieces and not marks_in(pieces[-1][-1:] + part[:1]):
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)


def as_parts(text: str) -> list[dict[str, Any]]:
    """Split text into the content parts that a multimodal chat template takes."""
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_MARK.split(text))
        if piece or not text
    ]


def as_content(text: str, placeholder: Placeholder, takes_parts: bool) -> str | list[dict[str, Any]]:
    """Return a message's content for a template. Without an image it stays the string that it is."""
    if takes_parts and marks_in(text):
        return as_parts(text)
    return replace_marks(text, lambda _: placeholder.before + placeholder.token + placeholder.after)
