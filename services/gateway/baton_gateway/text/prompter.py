"""Makes a prompt that holds every message, tool and past call, or refuses.

A template is a program, and may skip what it does not expect. So each chat is first rendered with a tracer in
every part. If one is missing, the chat is reworded, as little as will do.
"""

import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.text import repairs
from baton_gateway.text.repairs import BY_HARM, REPAIRS, Chat, Repair, WriteCalls
from baton_gateway.text.template import ChatTemplate

log = logging.getLogger(__name__)

Render = Callable[[Chat], str]

_TRACER = f"zq{secrets.token_hex(4)}n"
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_QUESTION = {"role": "user", "content": "q"}
_LOOP: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "r", "tool_call_id": "call_1"},
]
_NOTES = {
    repairs.system_as_user: "system messages",
    repairs.tools_as_text: "tools",
    repairs.calls_as_text: "past calls",
    repairs.results_as_user: "tool results",
}


def _traced(chat: Chat) -> tuple[Chat, list[str]]:
    """The chat with numbered tracers, and what each number stands for."""
    parts: list[str] = []

    def traced(holder: dict[str, Any], key: str, part: str) -> dict[str, Any]:
        if not holder.get(key, "").strip():
            return holder
        parts.append(part)
        return holder | {key: f"{holder[key]}{_TRACER}{len(parts) - 1}x"}

    def function(holder: dict[str, Any], kind: str) -> dict[str, Any]:
        part = f"{kind} {quoted(holder['function']['name'])}"
        return holder | {"function": traced(traced(holder["function"], "name", part), "description", part)}

    messages = []
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [function(call, "the past call of") for call in calls]}
        part = f"the {message['role']} message {quoted(message['content'], 40)}"
        messages.append(traced(message, "content", part))
    return replace(chat, messages=messages, tools=[function(tool, "the tool") for tool in chat.tools]), parts


def _repaired(chat: Chat, chosen: set[Repair]) -> Chat:
    for repair in REPAIRS:
        if repair in chosen:
            chat = repair(chat)
    return chat


def _fewest_repairs(chat: Chat, render: Render, always: set[Repair], param: str) -> set[Repair]:
    chat, parts = _traced(chat)

    def problem(reworded: Chat) -> ApiError | None:
        try:
            printed = set(map(int, re.findall(f"{_TRACER}([0-9]+)x", render(reworded))))
        except ApiError as error:
            return error
        lost = next((part for number, part in enumerate(parts) if number not in printed), None)
        return invalid(param, f"This model's chat template would leave out {lost}.") if lost else None

    if problem(_repaired(chat, always)) is None:
        return always
    chosen: set[Repair] = set(REPAIRS)
    if error := problem(best := _repaired(chat, chosen)):
        raise error
    for spared in BY_HARM:
        fewer = chosen - spared | always
        if (reworded := _repaired(chat, fewer)) == best or problem(reworded) is None:
            chosen, best = fewer, reworded
    return chosen


class Prompter:
    def __init__(self, template: ChatTemplate, write_calls: WriteCalls):
        self.template = template
        self._write_calls = write_calls
        self._always: set[Repair] = set()
        for messages, tools in (([{"role": "system", "content": "s"}, _QUESTION], []), (_LOOP, [_TOOL])):
            with suppress(ApiError):  # such a request will be told the cause
                chat, render = Chat(messages, tools, write_calls), self._renderer({}, True, "messages")
                self._always |= _fewest_repairs(chat, render, set(), "messages") & _NOTES.keys()
        self.knows_tools = repairs.tools_as_text not in self._always
        if not self.knows_tools:  # it may print any role that it is given, but its model has seen no `tool`
            self._always |= {repairs.calls_as_text, repairs.results_as_user}
        if notes := [note for repair, note in _NOTES.items() if repair in self._always]:
            log.info("The chat template has no place for these, so Baton writes them: %s", ", ".join(notes))

    def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        param: str = "messages",
    ) -> str:
        chat = Chat(messages, tools, self._write_calls)
        render = self._renderer(variables, add_generation_prompt, param)
        chat = _repaired(chat, _fewest_repairs(chat, render, self._always, param))
        return render(chat, continue_final_message=continue_final_message)

    def _renderer(self, variables: dict[str, Any], add_generation_prompt: bool, param: str) -> partial[str]:
        def render(chat: Chat, **options: bool) -> str:
            return self.template.render(chat.messages, chat.tools, variables, param=param, **options)

        return partial(render, add_generation_prompt=add_generation_prompt)
