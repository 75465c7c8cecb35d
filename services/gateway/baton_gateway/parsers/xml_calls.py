"""Parses arguments that each have a tag. Strings are unquoted, so only the schema tells 7 from "7"."""

import ast
from contextlib import suppress
from typing import Any

import msgspec

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader, Sink
from baton_gateway.parsers.schemas import Schema
from baton_gateway.parsers.tools import ParameterTags

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}


def as_json(text: str) -> str:
    return msgspec.json.encode(text).decode()


def admitted_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Return the JSON types that a schema allows, or an empty set if it does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        declared = schema.get("type")
        names = declared if isinstance(declared, list) else [declared]
        types.update(name for name in names if isinstance(name, str))
        if declared is None and isinstance(schema.get("enum"), list):
            types.update(*(_JSON_TYPES[type(value)] for value in schema["enum"]))
        for union in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(union), list):
                pending += schema[union]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_lookup(root, *reference.split("/")[1:]))
    return types


def _lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def to_json_literal(text: str) -> str | None:
    """Return the text as JSON, or None. Python literals count too, since some templates print those."""
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text)
        return text.strip()
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("{", "[")):
            return msgspec.json.encode(ast.literal_eval(text.strip())).decode()
    return None


def _typed_value(text: str, types: set[str]) -> str:
    if (literal := to_json_literal(text)) is None:
        return as_json(text)
    value = msgspec.json.decode(literal)
    is_text = isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)])
    return as_json(text) if is_text else literal


async def _copy_value(reader: ReplyReader, tags: ParameterTags, end: str, sink: Sink) -> bool:
    """Copy a value. A closing tag ends it only if another parameter or the end of the call follows."""
    while closing := await reader.read_until((tags.closing, tags.closing.strip()), sink):
        gap = await reader.skip_space()
        if await reader.sees(tags.opening) or await reader.sees(end) or not await reader.peek():
            return True
        sink(closing + gap)
    return False


async def _read_parameter(reader: ReplyReader, tags: ParameterTags, end: str, schema: Schema) -> bool:
    parts: list[str] = []
    after_key, *before_value = tags.middle.replace("><", "> <").split()
    if not await reader.read_until((after_key,), parts.append):
        return False
    for tag in before_value:
        await reader.skip_space()
        await reader.consume(tag)
    if tags.middle.endswith("\n"):
        await reader.consume("\n")
    key = "".join(parts)
    reader.emit_arguments(f"{as_json(key)}:")
    if (types := admitted_types(_lookup(schema, "properties", key), schema)) == {"string"}:
        reader.emit_arguments('"')
        closed = await _copy_value(reader, tags, end, reader.emit_escaped)
        reader.emit_arguments('"' if closed else "")
    else:  # the type is known only from the whole value
        parts.clear()
        closed = await _copy_value(reader, tags, end, parts.append)
        reader.emit_arguments(_typed_value("".join(parts), types) if closed else "".join(parts))
    return closed


async def read_xml_call(
    reader: ReplyReader, name: str, schema: Schema, tags: ParameterTags, end: str
) -> bool:
    """Read the parameters that follow a call's name, up to the tag `end`."""
    await reader.skip_space()
    if name and await reader.sees("{"):  # a grammar requires JSON if tags cannot express the schema
        reader.emit_call(name)
        closed = await copy_json(reader, reader.emit_arguments)
        await reader.skip_space()
        return closed
    if not name or not (await reader.sees(tags.opening) or await reader.sees(end)):
        return False
    reader.emit_call(name)
    reader.emit_arguments("{")
    separator = ""
    while await reader.consume(tags.opening):
        reader.emit_arguments(separator)
        if not await _read_parameter(reader, tags, end, schema):
            return False
        separator = ","
    if closed := await reader.sees(end):
        reader.emit_arguments("}")
    return closed
