"""Converts the messages and content blocks of Anthropic's API to chat messages."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from baton_gateway.api.body import convert
from baton_gateway.api.content import Content, ContentPart, Media, index_of_question, result_text, text_of
from baton_gateway.api.conversation import Effort
from baton_gateway.api.messages import CalledFunction, Message, PastCall
from baton_gateway.errors import invalid, quoted, required
from baton_gateway.notices import warn_once
from baton_gateway.text.image_marks import join_parts

_BILLING_HEADER = "x-anthropic-billing-header:"
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_UNREADABLE = ("redacted_thinking", "fallback")  # encrypted reasoning, and the mark of a change of model
_REASONS_TO_REFUSE: Mapping[str, str] = {
    "compaction": "Baton does not compact. Send the summary as text, in place of what it sums up.",
    "container_upload": "Baton has no containers. Leave it out.",
    "mcp_tool_listing": "Baton connects to no MCP server. List its tools in tools.",
    **dict.fromkeys(("tool_result", "tool_use", "thinking"), "such a block cannot stand in this place."),
}


class ToolChange(msgspec.Struct):
    type: str
    name: str | None = None


class Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    source: Any = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    tabs: Any = None
    state_changes: Any = None


class DocumentSource(msgspec.Struct):
    type: str
    data: str | None = None
    content: Content = None


class EffortChange(msgspec.Struct):
    effort: Effort | None = None


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None  # a system message may have only `output_config`
    output_config: EffortChange | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    @property
    def has_tool_result(self) -> bool:
        return isinstance(self.content, list) and any(block.type == "tool_result" for block in self.content)


def system_text(system: Content, media: Media) -> str:
    """Join the system blocks, without the billing line that Claude Code puts first.

    That line changes from one request to the next, so it would defeat the prefix cache.
    """
    text = text_of(system, "system", media.refusing())
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _source_text(block: Block, param: str, media: Media) -> str:
    """Write a document or a search result, below its title and the like."""
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        warn_once("citations has no effect: the model reads the text, but its reply has no citation blocks.")
    if block.type == "search_result":
        about = convert(block.source, str, f"{param}.source")
        text = _content_text(block.content, f"{param}.content", media)
    else:
        about, source = block.context, convert(block.source, DocumentSource, f"{param}.source")
        if source.type == "text":
            text = required(source.data, f"{param}.source.data")
        elif source.type == "content":
            text = text_of(source.content, f"{param}.source.content", media)
        else:
            text = media.in_place_of(ContentPart(f"{source.type}_document"), param)
    return "\n".join(filter(None, (block.title, about, text)))


def _block_text(block: Block, param: str, media: Media) -> str:
    match block.type:
        case "text":
            return required(block.text, f"{param}.text")
        case "document" | "search_result":
            return _source_text(block, param, media)
        case "browser_state":
            return result_text(
                {"tabs": block.tabs, "state_changes": block.state_changes or []}, param, media.refusing(False)
            )
        # The prompt lists every tool from the start, deferred or not, so these need only to be told.
        case "tool_reference":
            return f"The tool {required(block.tool_name, f'{param}.tool_name')} is available."
        case "tool_addition" | "tool_removal":
            if (tool := required(block.tool, f"{param}.tool")).type != "tool_reference":
                raise invalid(
                    f"{param}.tool", f"{param} can only refer to a tool by name. List the tool in tools."
                )
            state = "available" if block.type == "tool_addition" else "no longer available"
            return f"The tool {required(tool.name, f'{param}.tool.name')} is {state}."
    if reason := _REASONS_TO_REFUSE.get(block.type):
        raise invalid(param, f"{param} is of type {quoted(block.type)}, and {reason}")
    return media.in_place_of(ContentPart(block.type, source=block.source), param)


def _content_text(content: Any, param: str, media: Media) -> str:
    blocks = convert(content, str | list[Block | str] | None, param)
    if not isinstance(blocks, list):
        return blocks or ""
    return join_parts(
        block if isinstance(block, str) else _block_text(block, f"{param}[{index}]", media.refusing(False))
        for index, block in enumerate(blocks)
    )


def _result(block: Block, param: str, media: Media) -> Message:
    write = _content_text if block.type in ("tool_result", "mcp_tool_result") else result_text
    text = write(block.content, f"{param}.content", media)
    has_failed = block.is_error or block.status == "failed"
    return Message("tool", f"Error: {text}" if has_failed else text, tool_call_id=block.tool_use_id)


def _assistant_messages(blocks: list[Block], param: str, media: Media) -> Iterator[Message]:
    """Split the message at each result of a tool that Anthropic ran, since templates expect that apart."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[PastCall] = []

    def message() -> Message:
        return Message("assistant", join_parts(texts), reasoning="\n".join(thoughts), tool_calls=calls)

    for index, block in enumerate(blocks):
        where = f"{param}[{index}]"
        if block.type in _CALLS:
            calls.append(
                PastCall(CalledFunction(required(block.name, f"{where}.name"), block.input), block.id)
            )
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type.endswith("_tool_result"):
            yield from [message()] if texts or thoughts or calls else []
            yield _result(block, where, media)
            texts, thoughts, calls = [], [], []
        elif block.type not in _UNREADABLE:
            texts.append(_block_text(block, where, media))
    if not (blocks and blocks[-1].type.endswith("_tool_result")):
        yield message()


def _other_messages(source: InputMessage, blocks: list[Block], param: str, media: Media) -> list[Message]:
    """Convert a user's or a system message. Its `tool_result` blocks become `tool` messages before it."""
    texts, results = [], []
    for index, block in enumerate(blocks):
        if block.type == "tool_result" and source.role == "user":
            results.append(_result(block, f"{param}[{index}]", media))
        else:
            texts.append(_block_text(block, f"{param}[{index}]", media))
    return [*results, Message(source.role, join_parts(texts))] if texts or not results else results


def as_messages(sources: list[InputMessage], media: Media) -> Iterator[Message]:
    question = index_of_question(["tool" if each.has_tool_result else each.role for each in sources])
    last_user = max((index for index, each in enumerate(sources) if each.role == "user"), default=0)
    for index, source in enumerate(sources):
        param, is_cleared = (
            f"messages[{index}].content",
            source.clear_at == "next_user_message" and index < last_user,
        )
        if source.role == "system" and (is_cleared or not source.content):
            continue
        if isinstance(content := required(source.content, param), str):
            yield Message(source.role, content)
        elif source.role == "assistant":
            yield from _assistant_messages(content, param, media)
        else:
            yield from _other_messages(source, content, param, media.refusing(index == question))
