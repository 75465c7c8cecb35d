"""Converts the tool types of `/v1/responses` to the plain functions that chat templates take."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.tools import (
    AllowedTools,
    Function,
    InputGrammar,
    Name,
    NamedTool,
    Tool,
    ToolChoice,
    ToolMode,
    custom_function,
)
from baton_gateway.errors import invalid, quoted, required
from baton_gateway.limits import MAX_TOOLS
from baton_gateway.notices import warn_once


class InputFormat(InputGrammar, kw_only=True):
    type: Literal["text", "grammar"]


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


ResponsesTools = Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)]


class ResponsesToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: ResponsesTools | None = None


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client named it. The model sees a function called `function_name`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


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
                function = custom_function(client_tool.function_name, description, tool.format)
            functions.append((client_tool, Tool("function", function)))
        if len(functions) > MAX_TOOLS:
            raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    return functions


def as_tool_choice(choice: ToolMode | ResponsesToolChoice, offered: list[ClientTool]) -> ToolChoice:
    def function_names(name: str) -> list[str]:
        """A choice may name a function, one inside a namespace, or a whole namespace."""
        exact = any(tool.function_name == name for tool in offered)
        matches = [tool.function_name for tool in offered if name in (tool.name, tool.namespace)]
        return [name] if exact or not matches else matches

    if isinstance(choice, str):
        return choice
    if choice.type in ("function", "custom"):
        return NamedTool(function_names(required(choice.name, "tool_choice.name"))[0])
    if choice.type != "allowed_tools":
        message = f"tool_choice forces the tool {quoted(choice.type)}, but Baton runs no tools itself."
        raise invalid("tool_choice", f"{message} Offer a function in its place.", "unsupported_parameter")
    names = [
        name
        for index, tool in enumerate(required(choice.tools, "tool_choice.tools"))
        if not tool.is_hosted
        for name in function_names(required(tool.name, f"tool_choice.tools[{index}].name"))
    ]
    return AllowedTools(choice.mode or "auto", tuple(names))
