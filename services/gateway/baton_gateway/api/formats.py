"""The fields that shape a reply: response formats and tools."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.errors import invalid

Name = Annotated[str, Meta(min_length=1, max_length=256)]
FormatKind = Literal["text", "json_object", "json_schema"]


def schema_of(kind: FormatKind, schema: dict[str, Any] | None, schema_param: str) -> dict[str, Any] | None:
    if kind == "json_schema" and schema is None:
        raise invalid(schema_param, f"{schema_param} is required.", "missing_required_parameter")
    return {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: FormatKind
    json_schema: JsonSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        given = self.json_schema.schema if self.json_schema else None
        return schema_of(self.type, given, "response_format.json_schema.schema")


class Function(msgspec.Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class FunctionName(msgspec.Struct):
    name: Name


class NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: FunctionName


ToolMode = Literal["none", "auto", "required"]
