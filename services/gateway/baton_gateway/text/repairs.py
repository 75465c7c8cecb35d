"""Ways to reword a chat for a template that would refuse or skip a part of it.

With all of them, only user and assistant messages are left, in turn, which every template prints.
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
    """In the form that transformers gives to templates. Every content is a string."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    write_calls: WriteCalls  # in the model's format


Repair = Callable[[Chat], Chat]


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _each(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return replace(chat, messages=list(map(change, chat.messages)))


def complete_tools(chat: Chat) -> Chat:
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [tool | {"function": tool["function"] | usual | tool["function"]} for tool in chat.tools]
    return replace(chat, tools=tools)


def shorten_ids(chat: Chat) -> Chat:
    """Mistral's templates want nine letters or digits."""

    def short(given: str | None) -> str:
        if given and len(given) == 9 and given.isalnum():
            return given
        return hashlib.sha256((given or "").encode()).hexdigest()[:9]

    def change(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id"))}
        calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    return _each(chat, change)


def fill_blanks(chat: Chat) -> Chat:
    """A model may say nothing, and a tool return nothing, but some templates refuse to print that."""
    return _each(chat, lambda one: one if one["content"] or "tool_calls" in one else one | {"content": " "})


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    example = chat.write_calls([("tool_name", {"argument_name": "value"})])
    # SmolLM2-360M calls a tool with these words and not with milder ones, and best if a schema's type leads.
    functions = [tool["function"] for tool in chat.tools]
    typed = [one | {"parameters": {"type": "object"} | one.get("parameters", {})} for one in functions]
    listed = json.dumps([{"type": "function", "function": one} for one in typed], ensure_ascii=False)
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
        return _without(message, "tool_calls") | {"content": _joined(message["content"], text)}

    return _each(chat, change)


def results_as_user(chat: Chat) -> Chat:
    """A small model imitates tags around a result. Unadvised, it makes the same call again."""
    messages: list[Message] = []
    for are_results, run in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if are_results:
            messages.append(
                {"role": "user", "content": _joined(*(f"Tool result: {one['content']}" for one in run))}
            )
        else:
            messages += run
    if chat.messages[-1]["role"] == "tool":
        messages[-1]["content"] += "\n\nGo on from this result: answer in plain words, or call another tool."
    return replace(chat, messages=messages)


def one_call_a_message(chat: Chat) -> Chat:
    """Each call is followed by its own result."""
    messages: list[Message] = []
    later: dict[int, Message] = {}  # calls that wait for their result
    place_of: dict[str | None, int] = {}
    for message in chat.messages:
        if message["role"] == "tool":
            place = place_of.get(message.get("tool_call_id"), next(iter(later), -1))
            messages += [later.pop(place), message] if place in later else [message]
            continue
        messages += later.values()
        later, place_of = {}, {}
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        for place, call in enumerate(calls):
            later[place] = (message if place == 0 else {"role": "assistant", "content": ""}) | {
                "tool_calls": [call]
            }
        place_of = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
    return replace(chat, messages=[*messages, *later.values()])


def text_before_calls(chat: Chat) -> Chat:
    """What the model said beside its calls becomes a message of its own."""
    messages: list[Message] = []
    for message in chat.messages:
        if message["content"] and "tool_calls" in message:
            messages.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return replace(chat, messages=messages)


def _opening_system(chat: Chat) -> tuple[list[str], list[Message]]:
    opening = [one["content"] for one in takewhile(lambda one: one["role"] == "system", chat.messages)]
    return opening, chat.messages[len(opening) :]


def one_system_message(chat: Chat) -> Chat:
    """Those at the start are joined, and later ones become the user's."""
    opening, rest = _opening_system(chat)
    first = [chat.messages[0] | {"content": _joined(*opening)}] if opening else []
    return replace(
        chat, messages=first + [one | {"role": "user"} if one["role"] == "system" else one for one in rest]
    )


def system_as_user(chat: Chat) -> Chat:
    """The opening system message goes before the first user message's text."""
    opening, rest = _opening_system(chat)
    if not opening:
        return chat
    if not rest or rest[0]["role"] != "user":
        rest = [{"role": "user", "content": ""}, *rest]
    return replace(chat, messages=[rest[0] | {"content": _joined(*opening, rest[0]["content"])}, *rest[1:]])


def take_turns(chat: Chat) -> Chat:
    """The user speaks first, and neighbours of one role are joined."""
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
    joined = [turn[-1] | {"content": _joined(*(one["content"] for one in turn))} for turn in turns]
    return replace(chat, messages=joined)


# In the order in which they apply.
REPAIRS = (
    tools_as_text,
    complete_tools,
    calls_as_text,
    results_as_user,
    one_call_a_message,
    text_before_calls,
    shorten_ids,
    one_system_message,
    system_as_user,
    take_turns,
    fill_blanks,
)
# In the order in which they are done without: those that stray furthest from the model's habits go first.
BY_HARM: tuple[set[Repair], ...] = (
    {calls_as_text, results_as_user},
    {results_as_user},
    {tools_as_text},
    {calls_as_text},
    {system_as_user},
    {text_before_calls},
    {one_call_a_message},
    {take_turns},
    {one_system_message},
    {shorten_ids},
    {fill_blanks},
    {complete_tools},
)
