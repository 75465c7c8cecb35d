"""The `tools` and `tool_choice` of `/v1/chat/completions`."""

from typing import Annotated, Literal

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
from baton_gateway.errors import required
from baton_gateway.limits import MAX_TOOLS


class CustomFormat(msgspec.Struct):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class CustomTool(msgspec.Struct):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(msgspec.Struct):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None

    def as_function(self, param: str) -> Function:
        if self.type == "function":
            return required(self.function, f"{param}.function")
        custom = required(self.custom, f"{param}.custom")
        return custom_function(
            custom.name, custom.description, custom.format.grammar if custom.format else None
        )


ChatTools = Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]


class AllowedList(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: ChatTools


class ChatToolChoice(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedList | None = None


def as_tools(tools: list[ChatTool], param: str = "tools") -> list[Tool]:
    return [Tool("function", tool.as_function(f"{param}[{index}]")) for index, tool in enumerate(tools)]


def as_tool_choice(choice: ToolMode | ChatToolChoice) -> ToolChoice:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return NamedTool(
            ChatTool(choice.type, choice.function, choice.custom).as_function("tool_choice").name
        )
    allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
    tools = as_tools(allowed.tools, "tool_choice.allowed_tools.tools")
    return AllowedTools(allowed.mode, tuple(tool.function.name for tool in tools))
