"""Builds `/openapi.json` from the same declarations that route and validate requests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp.typedefs import Handler

from baton_config.version import VERSION
from baton_gateway.api.body import Body

_ERROR_FIELDS = {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")}
_ERROR_SCHEMA = {"type": "object", "properties": {"error": {"type": "object", "properties": _ERROR_FIELDS}}}


@dataclass(frozen=True)
class HttpRoute:
    path: str
    summary: str
    handler: Handler
    method: str = "GET"
    body: type[Body] | None = None


def describe(routes: Sequence[HttpRoute]) -> dict[str, Any]:
    bodies = [route.body for route in routes if route.body]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    error = {"description": "An error", "content": _json_content({"$ref": "#/components/schemas/Error"})}
    responses = {"200": {"description": "Success"}, "default": error}
    paths = {}
    for route in routes:
        operation: dict[str, Any] = {"summary": route.summary, "responses": responses}
        if route.body:
            operation["requestBody"] = {"required": True, "content": _json_content(reference_of[route.body])}
        if names := re.findall(r"\{(\w+)", route.path):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
            ]
        paths[re.sub(r":[^}]*", "", route.path)] = {route.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas | {"Error": _ERROR_SCHEMA}},
    }


def _json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
