"""The parts of a reply, as a parser gives them out. Plain `str` is content."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call begins."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's JSON object. It stays unfinished if the model leaves it so."""

    text: str


Piece = str | Reasoning | Call | Arguments
