"""Arguments written one to a tag. Strings are raw and the rest JSON, so only the schema tells 7 from "7"."""

import ast
from contextlib import suppress
from typing import Any

import msgspec

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader, Sink
from baton_gateway.parsers.tools import Parameter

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
    """The JSON types that a schema admits; none if it does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        declared = schema.get("type")
        types.update(
            name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)
        )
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


def respelt(text: str) -> str | None:
    """The JSON that the text means, if any. Some templates print values as Python does, and models follow."""
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text)
        return text.strip()
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("{", "[")):
            return msgspec.json.encode(ast.literal_eval(text.strip())).decode()
    return None


def _value(text: str, types: set[str]) -> str:
    if (spelt := respelt(text)) is None:
        return as_json(text)
    value = msgspec.json.decode(spelt)
    is_text = isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)])
    return as_json(text) if is_text else spelt


async def _copy_value(reader: ReplyReader, tags: Parameter, end: str, sink: Sink) -> bool:
    """The closing tag is part of the value, unless another parameter or the call's end follows it."""
    while closing := await reader.until((tags.closing, tags.closing.strip()), sink):
        gap = await reader.space()
        if await reader.sees(tags.opening) or await reader.sees(end) or not await reader.peek():
            return True
        sink(closing + gap)
    return False


async def _read_parameter(reader: ReplyReader, tags: Parameter, end: str, schema: dict[str, Any]) -> bool:
    parts: list[str] = []
    after_key, *before_value = tags.middle.replace("><", "> <").split()
    if not await reader.until((after_key,), parts.append):
        return False
    for tag in before_value:
        await reader.space()
        await reader.take(tag)
    if tags.middle.endswith("\n"):
        await reader.take("\n")
    key = "".join(parts)
    reader.arguments(f"{as_json(key)}:")
    if (types := admitted_types(_lookup(schema, "properties", key), schema)) == {"string"}:
        reader.arguments('"')
        closed = await _copy_value(reader, tags, end, lambda text: reader.arguments(as_json(text)[1:-1]))
        reader.arguments('"' if closed else "")
    else:  # the type shows only in the whole value
        parts.clear()
        closed = await _copy_value(reader, tags, end, parts.append)
        reader.arguments(_value("".join(parts), types) if closed else "".join(parts))
    return closed


async def read_xml_call(
    reader: ReplyReader, name: str, schema: dict[str, Any], tags: Parameter, end: str
) -> bool:
    """Read the parameters that follow a call's name, up to the tag `end`."""
    await reader.space()
    if name and await reader.sees("{"):  # a grammar asks for JSON where tags cannot express the schema
        reader.call(name)
        closed = await copy_json(reader, reader.arguments)
        await reader.space()
        return closed
    if not name or not (await reader.sees(tags.opening) or await reader.sees(end)):
        return False
    reader.call(name)
    reader.arguments("{")
    separator = ""
    while await reader.take(tags.opening):
        reader.arguments(separator)
        if not await _read_parameter(reader, tags, end, schema):
            return False
        separator = ","
    if closed := await reader.sees(end):
        reader.arguments("}")
    return closed
