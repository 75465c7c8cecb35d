"""Converts the `input` items of `/v1/responses` to chat messages."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from baton_gateway.api.body import convert
from baton_gateway.api.content import Content, ContentPart, Media, index_of_question, result_text, text_of
from baton_gateway.api.messages import CalledFunction, Message, PastCall
from baton_gateway.api.openai.responses_tools import ClientTool, ResponsesTool, ResponsesTools
from baton_gateway.api.tools import CUSTOM_KEY
from baton_gateway.errors import invalid, quoted, required

# OpenAI's built-in tools. A conversation that began on its servers has their calls in its history.
_CALLS_WITH_RESULTS = (
    "code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call", "web_search_call",
)  # fmt: skip
_CALLS = (
    "apply_patch_call", "clock_call", "computer_call", "local_shell_call", "program", "shell_call",
    "tool_search_call",
)  # fmt: skip
_RESULTS = (
    "apply_patch_call_output", "clock_call_output", "computer_call_output", "local_shell_call_output",
    "program_output", "shell_call_output", "tool_search_output",
)  # fmt: skip
_REASONS_TO_REFUSE: Mapping[str, str] = {
    "item_reference": "Baton stores no items. Send the item itself.",
    "compaction": "only the server that wrote it can read it. Send a summary as a message.",
    "compaction_trigger": "Baton does not compact. Ask the model for a summary.",
    "configuration_update": "Baton takes these settings from the request alone. Set them there.",
    "reasoning_deadline": "Baton has no persistent reasoning. Leave it out.",
    **dict.fromkeys(
        ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
        "Baton connects to no MCP server. Offer its tools as functions.",
    ),
    **dict.fromkeys(
        (f"video_{tool}_call{end}" for tool in ("metadata", "read") for end in ("", "_output")),
        "Baton takes no video. Leave it out.",
    ),
}


class Item(msgspec.Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    call_id: str | None = None
    output: Any = None
    tools: Any = None
    current_time: str | None = None
    # The arguments of the built-in tools, and their results.
    action: Any = None
    actions: Any = None
    code: Any = None
    operation: Any = None
    queries: Any = None
    revised_prompt: Any = None
    error: Any = None
    outputs: Any = None
    result: Any = None
    results: Any = None
    status: Any = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def _listed_tools(item: Item, param: str) -> list[ResponsesTool]:
    return list(convert(item.tools or [], ResponsesTools, f"{param}.tools"))


def added_tools(items: list[Item]) -> list[ResponsesTool]:
    """List the tools that items of the input add to the request's own."""
    return [
        tool
        for index, item in enumerate(items)
        if item.kind in ("additional_tools", "tool_search_output")
        for tool in _listed_tools(item, f"input[{index}]")
    ]


def _past_call(item: Item, param: str) -> PastCall:
    arguments = item.arguments
    if item.kind in ("function_call", "custom_tool_call"):
        name = ClientTool(required(item.name, f"{param}.name"), item.namespace).function_name
        if item.kind == "custom_tool_call":
            arguments = {CUSTOM_KEY: item.input or ""}
    else:
        name = item.name or item.kind.removesuffix("_call")
        arguments = arguments or item.given(
            "action", "actions", "code", "operation", "queries", "revised_prompt"
        )
    return PastCall(CalledFunction(name, arguments), item.call_id or item.id)


def _result(item: Item, param: str, media: Media) -> Message:
    if item.kind in ("function_call_output", "custom_tool_call_output"):
        where = f"{param}.output"
        text = text_of(convert(item.output, Content, where), where, media)
    elif item.kind == "image_generation_call":
        text = media.in_place_of(ContentPart("image", image=item.result), f"{param}.result")
    elif item.kind == "tool_search_output":
        text = result_text({"tools": [tool.name for tool in _listed_tools(item, param)]}, param, media)
    else:
        text = result_text(
            item.given("status", "output", "outputs", "result", "results", "error"), param, media
        )
    return Message("tool", text, tool_call_id=item.call_id or item.id)


def as_messages(items: list[Item], media: Media) -> list[Message]:
    messages: list[Message] = []
    question = index_of_question(
        ["tool" if item.kind.endswith("output") else item.role or "" for item in items]
    )

    def assistant(*, without_text: bool) -> Message:
        """Return the message to add to: a template takes a turn's reasoning, text and calls as one."""
        if not messages or messages[-1].role != "assistant" or (without_text and messages[-1].content):
            messages.append(Message("assistant"))
        return messages[-1]

    for index, item in enumerate(items):
        param, kind = f"input[{index}]", item.kind
        if kind == "message":
            where = f"{param}.content"
            text = text_of(required(item.content, where), where, media.refusing(index == question))
            if (role := required(item.role, f"{param}.role")) == "assistant":
                assistant(without_text=True).content = text
            else:
                messages.append(Message(role, text))
        elif kind == "reasoning":
            turn, text = (
                assistant(without_text=True),
                text_of(item.content or item.summary, f"{param}.content", Media(may_omit=False)),
            )
            turn.reasoning = "\n".join(filter(None, (turn.reasoning, text)))
        elif kind in ("function_call", "custom_tool_call", *_CALLS, *_CALLS_WITH_RESULTS):
            turn = assistant(without_text=False)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(_past_call(item, param))
            if kind in _CALLS_WITH_RESULTS:
                messages.append(_result(item, param, media))
        elif kind in ("function_call_output", "custom_tool_call_output", *_RESULTS):
            messages.append(_result(item, param, media))
        elif kind == "current_time_reminder":
            messages.append(
                Message("system", f"The time is {required(item.current_time, f'{param}.current_time')}.")
            )
        elif kind != "additional_tools":
            reason = _REASONS_TO_REFUSE.get(kind, "Baton does not know that type. Leave it out.")
            raise invalid(f"{param}.type", f"{param} is of type {quoted(kind)}, and {reason}")
    return messages
