"""The kinds of tool in `/v1/responses`, each shown to the model as a function."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.formats import Function, Name, Tool
from baton_gateway.errors import invalid, quoted, required
from baton_gateway.limits import MAX_TOOLS
from baton_gateway.notices import warn_once

CUSTOM_KEY = "input"  # of the one argument that holds a custom tool's text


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
        """A response spells out a function's missing fields."""
        fields = dict.fromkeys(("description", "parameters", "strict") if self.type == "function" else ())
        return fields | dict(msgspec.to_builtins(self))


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def shown_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def _custom(name: str, description: str | None, form: InputFormat | None) -> Function:
    text = {"type": "string"}
    if form and form.definition:
        warn_once(f"The grammar of the custom tool {quoted(name)} is shown to the model, and not enforced.")
        text["description"] = f"Follows this {form.syntax} grammar:\n{form.definition}"
    return Function(
        name, description, {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    )


def as_functions(
    tools: list[ResponsesTool], param: str = "tools", group: ResponsesTool | None = None
) -> list[tuple[Callee, Tool]]:
    functions = []
    for number, tool in enumerate(tools):
        where = f"{param}[{number}]"
        if tool.is_hosted:
            warn_once(f"Skipping a tool of type {quoted(tool.type)}: Baton runs no tools itself.")
        elif tool.type == "namespace" and group:
            raise invalid(where, f"{where} is a namespace inside a namespace.")
        elif tool.type == "namespace":
            functions += as_functions(tool.tools or [], f"{where}.tools", tool)
        else:
            callee = Callee(
                required(tool.name, f"{where}.name"), group.name if group else None, tool.type == "custom"
            )
            # The namespace is described once, with its first tool.
            texts = (group.description if group and not functions else None, tool.description)
            description = "\n".join(filter(None, texts)) or tool.description
            function = Function(callee.shown_name, description, tool.parameters, tool.strict)
            if callee.is_custom:
                function = _custom(callee.shown_name, description, tool.format)
            functions.append((callee, Tool("function", function)))
        if len(functions) > MAX_TOOLS:
            raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    return functions
