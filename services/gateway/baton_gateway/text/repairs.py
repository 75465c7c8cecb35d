"""Repairs that reword a chat for a template that would refuse or skip part of it.

With all of them applied, only alternating user and assistant messages remain, which every template prints.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any

Message = dict[str, Any]
WriteCalls = Callable[[Sequence[tuple[str, dict[str, Any]]]], str]


@dataclass(frozen=True)
class Chat:
    """Messages and tools in the form that transformers passes to templates. Every content is a string."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    write_calls: WriteCalls  # formats tool calls as the model writes them


Repair = Callable[[Chat], Chat]


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _map_messages(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return replace(chat, messages=list(map(change, chat.messages)))


def fill_tool_defaults(chat: Chat) -> Chat:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [tool | {"function": tool["function"] | defaults | tool["function"]} for tool in chat.tools]
    return replace(chat, tools=tools)


def spell_out_defaults(chat: Chat) -> Chat:
    """Turn the default of a parameter with choices into a string, the only kind that gpt-oss prints there."""

    def parameter(schema: Any) -> Any:
        has_choices = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if not has_choices or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    def change(function: dict[str, Any]) -> dict[str, Any]:
        parameters = function.get("parameters", {})
        if not isinstance(parameters.get("properties"), dict):
            return function
        properties = {key: parameter(schema) for key, schema in parameters["properties"].items()}
        return function | {"parameters": parameters | {"properties": properties}}

    return replace(chat, tools=[tool | {"function": change(tool["function"])} for tool in chat.tools])


def shorten_ids(chat: Chat) -> Chat:
    """Rewrite tool-call ids as nine letters or digits, which Mistral's templates require."""

    def short(call_id: str | None) -> str:
        if call_id and len(call_id) == 9 and call_id.isalnum():
            return call_id
        return hashlib.sha256((call_id or "").encode()).hexdigest()[:9]

    def change(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id"))}
        calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return _map_messages(chat, change)


def fill_blanks(chat: Chat) -> Chat:
    """Replace empty content with a space, because some templates refuse an empty reply or tool result."""
    blank = {"content": " "}
    return _map_messages(chat, lambda each: each if each["content"] or "tool_calls" in each else each | blank)


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    example = chat.write_calls([("tool_name", {"argument_name": "value"})])
    # SmolLM2-360M calls tools only with wording this strong, and best if `type` comes first in a schema.
    functions = [tool["function"] for tool in chat.tools]
    typed = [each | {"parameters": {"type": "object"} | each.get("parameters", {})} for each in functions]
    listed = json.dumps([{"type": "function", "function": each} for each in typed], ensure_ascii=False)
    text = (
        "You are an expert in function calling. "
        "Make one or more tool calls when they help to answer the question.\n\n"
        f"You have access to these tools:\n<tools>{listed}</tools>\n\n"
        f"To make tool calls, the output MUST be in this format, with no other text:\n{example}"
    )
    first, *others = chat.messages
    if first["role"] != "system":
        first, others = {"role": "system", "content": ""}, chat.messages
    return replace(chat, messages=[first | {"content": _joined(first["content"], text)}, *others], tools=[])


def calls_as_text(chat: Chat) -> Chat:
    def change(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        text = chat.write_calls([(function["name"], function["arguments"]) for function in functions])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": _joined(message["content"], text)}

    return _map_messages(chat, change)


def results_as_user(chat: Chat) -> Chat:
    """Rewrite tool results as user messages.

    They get no tags, which a small model would imitate. Without the closing advice, it repeats its call.
    """
    messages: list[Message] = []
    for are_results, run in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if are_results:
            content = _joined(*(f"Tool result: {each['content']}" for each in run))
            messages.append({"role": "user", "content": content})
        else:
            messages += run
    if chat.messages[-1]["role"] == "tool":
        messages[-1]["content"] += "\n\nGo on from this result: answer in plain words, or call another tool."
    return replace(chat, messages=messages)


def split_parallel_calls(chat: Chat) -> Chat:
    """Give each tool call an assistant message of its own, followed by its result."""
    messages: list[Message] = []
    pending_calls: dict[int, Message] = {}  # calls that wait for their result
    index_of_id: dict[str | None, int] = {}
    for message in chat.messages:
        if message["role"] == "tool":
            index = index_of_id.get(message.get("tool_call_id"), next(iter(pending_calls), -1))
            messages += [pending_calls.pop(index), message] if index in pending_calls else [message]
            continue
        messages += pending_calls.values()
        pending_calls, index_of_id = {}, {}
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        for index, call in enumerate(calls):
            carrier = message if index == 0 else {"role": "assistant", "content": ""}
            pending_calls[index] = carrier | {"tool_calls": [call]}
        index_of_id = {call["id"]: index for index, call in enumerate(calls) if call["id"]}
    return replace(chat, messages=[*messages, *pending_calls.values()])


def text_before_calls(chat: Chat) -> Chat:
    """Move the text that accompanies tool calls into a message of its own."""
    messages: list[Message] = []
    for message in chat.messages:
        if message["content"] and "tool_calls" in message:
            messages.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return replace(chat, messages=messages)


def _split_leading_system(chat: Chat) -> tuple[list[str], list[Message]]:
    leading = [each["content"] for each in takewhile(lambda each: each["role"] == "system", chat.messages)]
    return leading, chat.messages[len(leading) :]


def merge_system_messages(chat: Chat) -> Chat:
    """Join the leading system messages, and turn later ones into user messages."""
    leading, others = _split_leading_system(chat)
    first = [chat.messages[0] | {"content": _joined(*leading)}] if leading else []
    others = [each | {"role": "user"} if each["role"] == "system" else each for each in others]
    return replace(chat, messages=first + others)


def system_as_user(chat: Chat) -> Chat:
    """Prepend the leading system messages to the text of the first user message."""
    leading, others = _split_leading_system(chat)
    if not leading:
        return chat
    if not others or others[0]["role"] != "user":
        others = [{"role": "user", "content": ""}, *others]
    first = others[0] | {"content": _joined(*leading, others[0]["content"])}
    return replace(chat, messages=[first, *others[1:]])


def alternate_roles(chat: Chat) -> Chat:
    """Make the user speak first, and join adjacent messages of the same role."""
    turns: list[list[Message]] = []
    for message in chat.messages:
        role = message["role"]
        previous = turns[-1][-1] if turns else {"role": "system"}
        if role == "assistant" and previous["role"] == "system" and len(turns) < 2:
            turns.append([{"role": "user", "content": " "}])
        if role == previous["role"] in ("user", "assistant") and "tool_calls" not in previous | message:
            turns[-1].append(message)
        else:
            turns.append([message])
    joined = [turn[-1] | {"content": _joined(*(each["content"] for each in turn))} for turn in turns]
    return replace(chat, messages=joined)


# The repairs, in the order in which they are applied.
REPAIRS = (
    tools_as_text,
    fill_tool_defaults,
    spell_out_defaults,
    calls_as_text,
    results_as_user,
    split_parallel_calls,
    text_before_calls,
    shorten_ids,
    merge_system_messages,
    system_as_user,
    alternate_roles,
    fill_blanks,
)
# The order in which repairs are tried for removal: those furthest from the model's training come first.
REPAIRS_BY_HARM: tuple[set[Repair], ...] = (
    {calls_as_text, results_as_user},
    {results_as_user},
    {tools_as_text},
    {calls_as_text},
    {system_as_user},
    {text_before_calls},
    {split_parallel_calls},
    {alternate_roles},
    {merge_system_messages},
    {shorten_ids},
    {fill_blanks},
    {spell_out_defaults},
    {fill_tool_defaults},
)
