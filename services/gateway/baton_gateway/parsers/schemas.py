"""Checks the size of clients' JSON schemas, and rewrites them into what llguidance accepts."""

import json
import re
from collections.abc import Iterator
from typing import Any

from baton_gateway import limits
from baton_gateway.errors import invalid

Schema = dict[str, Any]

_ONE_SCHEMA = ("additionalProperties", "items", "additionalItems", "propertyNames", "not", "contains")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

# Formats that pydantic and zod write and llguidance does not know. Those without a pattern admit any text.
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMATS = {
    **dict.fromkeys(("path", "file-path", "directory-path", "binary", "password")),
    **{f"uuid{version}": _UUID.replace("V", str(version)) for version in range(1, 9)},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
}
# Look-around, word boundaries and back-references, which no finite automaton has.
_NOT_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")


def _nodes(root: Schema) -> Iterator[Schema]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            for key, value in node.items():
                if isinstance(value, list) and key in _LISTS_OF_SCHEMAS:
                    pending += value
                elif isinstance(value, dict) and key in _MAPS_OF_SCHEMAS:
                    pending += value.values()
                elif isinstance(value, dict) and key in _ONE_SCHEMA:
                    pending.append(value)


def properties_of(node: Schema) -> dict[str, Any]:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def required_of(node: Schema) -> set[str]:
    return set(map(str, node["required"])) if isinstance(node.get("required"), list) else set()


def check_size(schemas: list[Schema], param: str) -> None:
    def check(size: int, unit: str, limit: int) -> None:
        if size > limit:
            raise invalid(param, f"The schemas in {param} have {size:,} {unit}, but the limit is {limit:,}.")

    check(sum(len(json.dumps(schema)) for schema in schemas), "bytes", limits.MAX_SCHEMA_BYTES)
    members = 0
    pending: list[Any] = list(schemas)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            value = [None if key == "enum" and type(child) is list else child for key, child in value.items()]
        if isinstance(value, list):
            check(len(value), "members in one object or list", limits.MAX_SCHEMA_WIDTH)
            members += len(value)
            pending += value
    nodes = [node for schema in schemas for node in _nodes(schema)]
    optional = sum(len(properties_of(node).keys() - required_of(node)) for node in nodes)
    check(optional, "optional properties", limits.MAX_OPTIONAL_PROPERTIES)
    check(members, "keys and list items", limits.MAX_SCHEMA_MEMBERS)


def enforceable(schema: Schema, *, strict: bool) -> tuple[Schema, list[str]]:
    """Return a copy that llguidance accepts, and a list of what it drops. A strict schema loses nothing."""
    schema, unenforced = json.loads(json.dumps(schema)), []
    nodes = list(_nodes(schema))
    needed = {id(schema), *(id(properties_of(node).get(key)) for node in nodes for key in required_of(node))}
    for node in nodes:
        # This is zod's `never`. It cannot be enforced where a value is required.
        if node.get("not") in ({}, True) and id(node) not in needed:
            del node["not"]
            node["allOf"] = [False]
        if node.get("propertyNames") in ({}, {"type": "string"}):
            del node["propertyNames"]
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if isinstance(name := node.get("format"), str) and name in _FORMATS:
            del node["format"]
            if _FORMATS[name]:
                node.setdefault("pattern", _FORMATS[name])
        if not strict and isinstance(node.get("pattern"), str) and _NOT_REGULAR.search(node["pattern"]):
            unenforced.append(f"the pattern {node.pop('pattern')}")
        for bound in () if strict else _BOUNDS:
            if isinstance(node.get(bound), int | float) and abs(node[bound]) >= 2**63:  # zod's float32
                unenforced.append(f"{bound} {node.pop(bound)}")
    return schema, unenforced


def _is_composed(node: Schema) -> bool:
    """Whether a schema spreads one object's properties over several subschemas."""
    combined = node.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    return several or bool(combined and properties_of(node))


def close_objects(schema: Schema) -> None:
    """Forbid undeclared properties in objects that declare some. Otherwise a model invents keys for ever."""
    nodes = list(_nodes(schema))
    if any(map(_is_composed, nodes)):  # closing one part would forbid the properties of the others
        nodes = [] if _is_composed(schema) else [schema]
    for node in nodes:
        declared = properties_of(node).keys()
        if declared and "patternProperties" not in node and declared >= required_of(node):
            node.setdefault("additionalProperties", False)
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "title", "description"}:
        schema["additionalProperties"] = False  # a tool without arguments
