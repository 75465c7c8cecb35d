"""Converts the tool types of `/v1/responses` to the plain functions that chat templates take."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.tools import Function, Name, Tool
from baton_gateway.errors import invalid, quoted, required
from baton_gateway.limits import MAX_TOOLS
from baton_gateway.notices import warn_once

CUSTOM_KEY = "input"  # names the only argument of the function that stands for a custom tool


class InputFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(msgspec.Struct, omit_defaults=True):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None" = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")

    def echoed(self) -> dict[str, Any]:
        """Return the tool as the response repeats it, with null for a function's absent fields."""
        fields = dict.fromkeys(("description", "parameters", "strict") if self.type == "function" else ())
        return fields | dict(msgspec.to_builtins(self))


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client named it. The model sees a function called `function_name`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def _custom_function(name: str, description: str | None, input_format: InputFormat | None) -> Function:
    text = {"type": "string"}
    if input_format and input_format.definition:
        warn_once(f"The grammar of the custom tool {quoted(name)} is shown to the model, and not enforced.")
        text["description"] = f"Follows this {input_format.syntax} grammar:\n{input_format.definition}"
    parameters = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    return Function(name, description, parameters)


def as_functions(
    tools: list[ResponsesTool], param: str = "tools", namespace: ResponsesTool | None = None
) -> list[tuple[ClientTool, Tool]]:
    functions = []
    for index, tool in enumerate(tools):
        where = f"{param}[{index}]"
        if tool.is_hosted:
            warn_once(f"Skipping a tool of type {quoted(tool.type)}: Baton runs no tools itself.")
        elif tool.type == "namespace" and namespace:
            raise invalid(where, f"{where} is a namespace inside a namespace.")
        elif tool.type == "namespace":
            functions += as_functions(tool.tools or [], f"{where}.tools", tool)
        else:
            name = required(tool.name, f"{where}.name")
            client_tool = ClientTool(name, namespace.name if namespace else None, tool.type == "custom")
            # The namespace is described once, with its first tool.
            texts = (namespace.description if namespace and not functions else None, tool.description)
            description = "\n".join(filter(None, texts)) or tool.description
            function = Function(client_tool.function_name, description, tool.parameters, tool.strict)
            if client_tool.is_custom:
                function = _custom_function(client_tool.function_name, description, tool.format)
            functions.append((client_tool, Tool("function", function)))
        if len(functions) > MAX_TOOLS:
            raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    return functions
