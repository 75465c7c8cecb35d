"""Tools as chat templates take them: plain functions. Each API converts its own kinds of tool to these."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.body import parse_object
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.notices import warn_once

Name = Annotated[str, Meta(min_length=1, max_length=256)]
ToolMode = Literal["none", "auto", "required"]

CUSTOM_KEY = "input"  # names the only argument of the function that stands for a custom tool


class Function(msgspec.Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        fields = {key: getattr(self.function, key) for key in ("name", "description", "parameters")}
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class NamedTool:
    """A `tool_choice` that forces one call of this tool."""

    name: str


@dataclass(frozen=True)
class AllowedTools:
    """A `tool_choice` that limits the calls to some tools. The prompt, and so its cache, keeps them all."""

    mode: Literal["auto", "required"]
    names: tuple[str, ...]


ToolChoice = ToolMode | NamedTool | AllowedTools


class InputGrammar(msgspec.Struct, omit_defaults=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


def custom_function(name: str, description: str | None, grammar: InputGrammar | None) -> Function:
    """Describe a custom tool, whose input is free text, as a function with one string argument."""
    text = {"type": "string"}
    if grammar and grammar.definition:
        warn_once(f"The grammar of the custom tool {quoted(name)} is shown to the model, and not enforced.")
        text["description"] = f"Follows this {grammar.syntax} grammar:\n{grammar.definition}"
    parameters = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    return Function(name, description, parameters)


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """Return a past call's arguments as the object that templates need, or wrap invalid JSON in one."""
    if isinstance(arguments, dict):
        return arguments
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    try:
        return {} if text.strip() in ("", "null") else parse_object(text, None)
    except ApiError:
        return {"invalid_json": text}


def custom_input(arguments: str) -> str:
    """Return a custom tool's input, from the arguments that the model wrote for its function."""
    text = parse_arguments(arguments).get(CUSTOM_KEY)
    return text if isinstance(text, str) else arguments


def only_hosted_tools_error(kind: str) -> ApiError:
    """Hosted tools are skipped if the request has others. With no others, the model would invent results."""
    message = f"Baton runs no tools itself, and the request offers only such tools: {quoted(kind)} is one."
    return invalid("tools", f"{message} Offer a function in its place.", "unsupported_parameter")
