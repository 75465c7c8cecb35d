"""The pieces of a reply that a parser emits. A plain `str` is content."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """The start of a tool call."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A fragment of the latest call's JSON arguments. They stay incomplete if the model leaves them so."""

    text: str


Piece = str | Reasoning | Call | Arguments
