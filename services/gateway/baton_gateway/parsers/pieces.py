"""The pieces of a reply that a parser emits. A plain `str` is content."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """The start of a tool call."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A fragment of the latest call's JSON arguments. Together, the fragments are a valid JSON object."""

    text: str


Piece = str | Reasoning | Call | Arguments


def merged(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces with each run of texts of one kind joined, so that callers handle few of them."""
    if len(pieces) < 2:
        return pieces.copy()
    joined: list[Piece] = []
    for kind, group in groupby(pieces, type):
        run: list[Any] = list(group)
        if kind is Call:
            joined += run
        else:
            joined.append("".join(run) if kind is str else kind("".join(each.text for each in run)))
    return joined
