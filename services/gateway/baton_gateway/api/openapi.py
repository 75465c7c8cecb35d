"""`/openapi.json`, made from the same declarations that route and check requests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp.typedefs import Handler

from baton_gateway.api.body import Body

_ERROR = {
    "type": "object",
    "properties": {
        "error": {
            "type": "object",
            "properties": {
                name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")
            },
        }
    },
}


@dataclass(frozen=True)
class HttpRoute:
    path: str
    summary: str
    handler: Handler
    body: type[Body] | None = None  # a route with one is a POST
    acts: bool = False  # and so is this, without one

    @property
    def method(self) -> str:
        return "POST" if self.body or self.acts else "GET"


def describe(routes: Sequence[HttpRoute]) -> dict[str, Any]:
    bodies = [route.body for route in routes if route.body]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    paths = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.summary,
            "responses": {
                "200": {"description": "Success"},
                "default": {
                    "description": "An error",
                    "content": _json({"$ref": "#/components/schemas/Error"}),
                },
            },
        }
        if route.body:
            operation["requestBody"] = {"required": True, "content": _json(reference_of[route.body])}
        if names := re.findall(r"\{(\w+)", route.path):
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
            ]
        paths[re.sub(r":[^}]*", "", route.path)] = {route.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve")},
        "paths": paths,
        "components": {"schemas": schemas | {"Error": _ERROR}},
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
