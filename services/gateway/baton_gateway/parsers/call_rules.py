"""The grammar of tool calls, in a model's own format."""

import json
from typing import Any

from baton_gateway.parsers.lark import Lark, literal
from baton_gateway.parsers.schemas import Schema, properties_of, required_of
from baton_gateway.parsers.tools import Parameter, ToolFormat
from baton_gateway.parsers.xml_calls import admitted_types

_REMARKS = frozenset({"title", "description", "default", "examples", "$schema"})
_ANY_TEXT = (
    {"type": "string"},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
)


def _demands(schema: Any) -> Any:
    return {key: schema[key] for key in schema.keys() - _REMARKS} if isinstance(schema, dict) else schema


def _tagged_value(lark: Lark, tags: Parameter, schema: Any, *, strict: bool) -> str | None:
    """A value and its closing tag, unless the schema puts demands on a string, which is written raw."""
    demands, types = _demands(schema), admitted_types(schema, {})
    if demands in _ANY_TEXT:
        return lark.text_through(tags.closing.strip())
    if types == {"string"} and demands.keys() - {"type"} == {"enum"} and isinstance(demands["enum"], list):
        words = [word for word in demands["enum"] if isinstance(word, str)]
        if words and all(words):
            return f"({' | '.join(map(literal, words))}) {lark.spell(tags.closing)}"
    if types and "string" not in types:
        return f"{lark.json(schema, strict=strict)} {lark.spell(tags.closing)}"
    return None


def _tagged_arguments(lark: Lark, tags: Parameter, schema: Schema, *, strict: bool) -> str | None:
    properties, required = properties_of(schema), required_of(schema)
    is_plain = (
        _demands(schema).keys() <= {"type", "properties", "required", "additionalProperties"}
        and schema.get("additionalProperties") is False
        and required <= properties.keys()
        and '"$ref"' not in json.dumps(schema)
    )
    if not is_plain:
        return None
    parameters = []
    for key, own in properties.items():
        if (value := _tagged_value(lark, tags, own, strict=strict)) is None:
            return None
        parameter = lark.rule(
            f"{lark.spell(tags.opening + key + tags.middle)} {value} {lark.spell(tags.gap)}"
        )
        parameters.append(parameter if key in required else f"{parameter}?")
    return " ".join(parameters)


def call_rule(
    lark: Lark, form: ToolFormat, prefix: str, name: str, schema: Schema, *, strict: bool, like_json: bool
) -> str:
    before, after = form.around_arguments(name)
    arguments = form.parameter and _tagged_arguments(lark, form.parameter, schema, strict=strict)
    if arguments is None:
        arguments = lark.json(schema | {"type": "object"}, strict=strict)
    return lark.rule(f"{lark.spell(prefix + before, like_json=like_json)} {arguments} {lark.spell(after)}")
