"""Tool definitions in the shape of OpenAI's chat API. The other APIs convert theirs to these."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.limits import MAX_TOOLS

Name = Annotated[str, Meta(min_length=1, max_length=256)]
ToolMode = Literal["none", "auto", "required"]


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


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class FunctionName(msgspec.Struct):
    name: Name


class NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: FunctionName


def named_tool(name: str) -> NamedTool:
    return NamedTool("function", FunctionName(name))


def only_hosted_tools_error(kind: str) -> ApiError:
    """Hosted tools are skipped if the request has others. With no others, the model would invent results."""
    message = f"Baton runs no tools itself, and the request offers only such tools: {quoted(kind)} is one."
    return invalid("tools", f"{message} Offer a function in its place.", "unsupported_parameter")
