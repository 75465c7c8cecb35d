"""Builds the grammar rule for a call of one tool, in the model's own format."""

import json
from typing import Any

from baton_gateway.parsers.lark import Lark, literal
from baton_gateway.parsers.schemas import Schema, properties_of, required_of
from baton_gateway.parsers.tools import ParameterTags, ToolFormat
from baton_gateway.parsers.xml_calls import admitted_types

_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$schema"})
_ANY_TEXT = (
    {"type": "string"},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
)


def _without_annotations(schema: Any) -> Any:
    return {key: schema[key] for key in schema.keys() - _ANNOTATIONS} if isinstance(schema, dict) else schema


def _tagged_value(lark: Lark, tags: ParameterTags, schema: Any, *, strict: bool) -> str | None:
    """Return the rule for a value and its closing tag, or None if a raw string cannot meet the schema."""
    keywords, types = _without_annotations(schema), admitted_types(schema, {})
    if keywords in _ANY_TEXT:
        return lark.text_through(tags.closing.strip())
    if types == {"string"} and keywords.keys() - {"type"} == {"enum"} and isinstance(keywords["enum"], list):
        words = [word for word in keywords["enum"] if isinstance(word, str)]
        if words and all(words):
            return f"({' | '.join(map(literal, words))}) {lark.exact(tags.closing)}"
    if types and "string" not in types:
        return f"{lark.json(schema, strict=strict)} {lark.exact(tags.closing)}"
    return None


def _tagged_arguments(lark: Lark, tags: ParameterTags, schema: Schema, *, strict: bool) -> str | None:
    properties, required = properties_of(schema), required_of(schema)
    is_plain = (
        _without_annotations(schema).keys() <= {"type", "properties", "required", "additionalProperties"}
        and schema.get("additionalProperties") is False
        and required <= properties.keys()
        and '"$ref"' not in json.dumps(schema)
    )
    if not is_plain:
        return None
    parameters = []
    for key, property_schema in properties.items():
        if (value := _tagged_value(lark, tags, property_schema, strict=strict)) is None:
            return None
        opening = lark.exact(tags.opening + key + tags.middle)
        parameter = lark.rule(f"{opening} {value} {lark.exact(tags.gap)}")
        parameters.append(parameter if key in required else f"{parameter}?")
    return " ".join(parameters)


def call_rule(
    lark: Lark, form: ToolFormat, prefix: str, name: str, schema: Schema, *, strict: bool, like_json: bool
) -> str:
    before, after = form.around_arguments(name)
    arguments = form.parameter and _tagged_arguments(lark, form.parameter, schema, strict=strict)
    if arguments is None:
        arguments = lark.json(schema | {"type": "object"}, strict=strict)
    return lark.rule(f"{lark.exact(prefix + before, like_json=like_json)} {arguments} {lark.exact(after)}")
