"""The registry of tool-call and reasoning formats. The first whose signature is in a template is chosen."""

from collections.abc import Sequence
from typing import TypeVar

from baton_gateway.parsers import (
    deepseek,
    gemma4,
    glm,
    granite,
    harmony,
    hermes,
    lfm2,
    llama3_json,
    minimax_m2,
    mistral,
    nemotron,
    qwen3_xml,
    reasoning,
    smollm2,
)  # fmt: skip
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat

TOOL_FORMATS = (
    minimax_m2.FORMAT,
    deepseek.FORMAT_3,
    deepseek.FORMAT_3_1,
    lfm2.FORMAT,
    nemotron.FORMAT,
    gemma4.FORMAT,
    harmony.FORMAT,
    glm.FORMAT_4_7,
    glm.FORMAT_4_5,
    qwen3_xml.FORMAT,
    mistral.FORMAT,
    mistral.LIST_FORMAT,
    granite.FORMAT,
    smollm2.FORMAT,
    hermes.FORMAT,
    llama3_json.FORMAT,
)
REASONING_FORMATS = (
    harmony.REASONING,
    gemma4.REASONING,
    mistral.REASONING,
    granite.REASONING_3_2,
    granite.REASONING_3_3,
    reasoning.THINK_TAGS,
)
DEFAULT_TOOL_FORMAT = smollm2.FORMAT

F = TypeVar("F", ToolFormat, ReasoningFormat)


def names_of(formats: Sequence[F]) -> tuple[str, ...]:
    return tuple(sorted({name for each in formats for name in each.names}))


def pick_format(formats: Sequence[F], name: str | None, template: str) -> F | None:
    """Choose a format by flag or by template. If a name covers several versions, the template decides."""
    named = [each for each in formats if name in each.names]
    fallback = named[0] if named else None
    return next((each for each in named or formats if each.signature in template), fallback)
