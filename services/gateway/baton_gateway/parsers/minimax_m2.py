"""MiniMax-M2: `<invoke name="f"><parameter name="k">value</parameter></invoke>` inside one pair of tags.

Strings are written raw and other values as JSON, so only the schema tells `7` from `"7"`.
"""

import re
from functools import partial
from typing import Any

import msgspec

from baton_gateway.parsers.pieces import Parser, ToolCall
from baton_gateway.parsers.tools import Schemas, TaggedCalls, ToolFormat

_OPENING = "<minimax:tool_call>"
_CLOSING = "</minimax:tool_call>"
_INVOKE = re.compile(r'\s*<invoke name="([^"]+)">')
_PARAMETER = re.compile(
    r'\s*<parameter name="([^"]*)">(.*?)</parameter>(?=\s*(?:<parameter name="|</invoke>))', re.DOTALL
)
_INVOKE_END = re.compile(r"\s*</invoke>\s*")
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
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


def _value(text: str, types: set[str]) -> Any:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
    if isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)]):
        return text
    return msgspec.Raw(text.strip())


def _read(schemas: Schemas, body: str) -> list[ToolCall]:
    calls, position = [], 0
    while invoke := _INVOKE.match(body, position):
        schema, arguments, position = schemas.get(invoke[1], {}), {}, invoke.end()
        while parameter := _PARAMETER.match(body, position):
            key, text = parameter.groups()
            arguments[key] = _value(text, _types(_lookup(schema, "properties", key), schema))
            position = parameter.end()
        if (end := _INVOKE_END.match(body, position)) is None:
            return []
        calls.append(ToolCall(invoke[1], msgspec.json.encode(arguments).decode()))
        position = end.end()
    return calls if position == len(body) else []


def _ends_outside_a_value(body: str) -> bool:
    return body.rfind("<parameter name=") <= body.rfind("</parameter>")


def _parser(schemas: Schemas) -> Parser:
    return TaggedCalls(_OPENING, _CLOSING, partial(_read, schemas), _ends_outside_a_value)


FORMAT = ToolFormat(sign=_OPENING, markers=(_OPENING, _CLOSING), parser=_parser)
