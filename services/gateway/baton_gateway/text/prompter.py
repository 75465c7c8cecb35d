"""Renders a prompt that contains every message, tool and past call, or refuses the request.

A chat template is a program, and may silently skip what it does not expect. So each chat is first rendered
with a tracer string in every part. If a tracer is missing, the chat is reworded with the fewest repairs.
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
from baton_gateway.text import image_marks, repairs
from baton_gateway.text.image_marks import Placeholder
from baton_gateway.text.past_reasoning import PLACEMENTS, Placement, as_given
from baton_gateway.text.repairs import REPAIRS, REPAIRS_BY_HARM, Chat, Repair, WriteCalls
from baton_gateway.text.template import ChatTemplate

log = logging.getLogger(__name__)

Render = Callable[[Chat], str]

_TRACER = f"zq{secrets.token_hex(4)}n"
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_QUESTION = {"role": "user", "content": "q"}
_TOOL_LOOP: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "r", "tool_call_id": "call_1"},
]
# The roles whose images a template may take as content parts, in the order in which they are tried. In other
# messages the image's placeholder is written into the text, which every template prints.
_ROLES_WITH_PARTS = (("system", "user", "tool"), ("user", "tool"), ("user",), ())
_REPAIRED_PARTS = {
    repairs.system_as_user: "system messages",
    repairs.tools_as_text: "tools",
    repairs.calls_as_text: "past calls",
    repairs.results_as_user: "tool results",
}


def _traced(chat: Chat) -> tuple[Chat, list[str]]:
    """Append a numbered tracer to each part of a chat. Also returns a description of each part."""
    parts: list[str] = []

    def traced(fields: dict[str, Any], key: str, part: str) -> dict[str, Any]:
        if not fields.get(key, "").strip():
            return fields
        parts.append(part)
        return fields | {key: f"{fields[key]}{_TRACER}{len(parts) - 1}x"}

    def function(fields: dict[str, Any], kind: str) -> dict[str, Any]:
        part = f"{kind} {quoted(fields['function']['name'])}"
        return fields | {"function": traced(traced(fields["function"], "name", part), "description", part)}

    messages = []
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [function(call, "the past call of") for call in calls]}
        shown = image_marks.replace_marks(message["content"][:41], lambda _: "[image]")
        part = f"the {message['role']} message {quoted(shown, 40)}"
        messages.append(traced(message, "content", part))
    return replace(chat, messages=messages, tools=[function(tool, "the tool") for tool in chat.tools]), parts


def _repaired(chat: Chat, chosen: set[Repair]) -> Chat:
    for repair in REPAIRS:
        if repair in chosen:
            chat = repair(chat)
    return chat


def _placed(chat: Chat, place: Placement) -> list[dict[str, Any]]:
    return [
        place(message) if message["role"] == "assistant" and "reasoning_content" in message else message
        for message in chat.messages
    ]


def _fewest_repairs(chat: Chat, render: Render, required: set[Repair], param: str) -> set[Repair]:
    chat, parts = _traced(chat)

    def problem(reworded: Chat) -> ApiError | None:
        try:
            printed = set(map(int, re.findall(f"{_TRACER}([0-9]+)x", render(reworded))))
        except ApiError as error:
            return error
        lost = next((part for index, part in enumerate(parts) if index not in printed), None)
        return invalid(param, f"This model's chat template would leave out {lost}.") if lost else None

    if problem(_repaired(chat, required)) is None:
        return required
    chosen: set[Repair] = set(REPAIRS)
    if error := problem(best := _repaired(chat, chosen)):
        raise error
    # Starting from all the repairs, drop each one that the template can do without.
    for dropped in REPAIRS_BY_HARM:
        fewer = chosen - dropped | required
        if (reworded := _repaired(chat, fewer)) == best or problem(reworded) is None:
            chosen, best = fewer, reworded
    return chosen


class Prompter:
    def __init__(self, template: ChatTemplate, write_calls: WriteCalls):
        self._template = template
        self._write_calls = write_calls
        self._place_reasoning: Placement = as_given
        self._needs_parts = not self._prints(_TRACER) and self._prints(image_marks.as_parts(_TRACER))
        self._required: set[Repair] = set()  # the repairs that these two probes show the template to need
        for messages, tools in (([{"role": "system", "content": "s"}, _QUESTION], []), (_TOOL_LOOP, [_TOOL])):
            with suppress(ApiError):  # a real request of this kind will get the error
                chat = Chat(messages, tools, write_calls)
                needed = _fewest_repairs(chat, partial(self._render, {}), set(), "messages")
                self._required |= needed & _REPAIRED_PARTS.keys()
        self.knows_tools = repairs.tools_as_text not in self._required
        if not self.knows_tools:  # the template may print any role, but its model has never seen `tool`
            self._required |= {repairs.calls_as_text, repairs.results_as_user}
        self._place_reasoning = next(filter(self._prints_reasoning, PLACEMENTS), as_given)
        if parts := [part for repair, part in _REPAIRED_PARTS.items() if repair in self._required]:
            log.info("The chat template has no place for these, so Baton writes them: %s", ", ".join(parts))

    def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        param: str = "messages",
        placeholder: Placeholder | None = None,
    ) -> str:
        """With a `placeholder`, the messages may hold marks of images, and the prompt then holds them too."""
        chat = Chat(messages, tools, self._write_calls)
        write = partial(self._render_with_images, placeholder) if placeholder else self._render
        render = partial(write, variables, add_generation_prompt=add_generation_prompt, param=param)
        chat = _repaired(chat, _fewest_repairs(chat, render, self._required, param))
        return render(chat, continue_final_message=continue_final_message)

    def _prints_reasoning(self, place: Placement) -> bool:
        """Whether the template prints the reasoning of a tool loop, and the text beside it, if placed so."""
        # The line break shows whether it is printed as text, or only inside the JSON of an unknown part.
        texts = {"reasoning_content": f"{_TRACER}\nreasoning", "content": f"{_TRACER}content"}
        question, call, result = _TOOL_LOOP
        chat = _repaired(Chat([question, call | texts, result], [_TOOL], self._write_calls), self._required)
        try:
            prompt = self._template.render(_placed(chat, place), chat.tools, {})
        except ApiError:
            return False
        return all(text in prompt for text in texts.values())

    def _prints(self, content: Any) -> bool:
        """Whether the template prints a question in this form. Some multimodal ones skip a plain string."""
        try:
            return _TRACER in self._template.render([{"role": "user", "content": content}], None, {})
        except ApiError:
            return False

    def _render(self, variables: dict[str, Any], chat: Chat, **options: Any) -> str:
        messages = _placed(chat, self._place_reasoning)
        if self._needs_parts:
            messages = [
                each | {"content": image_marks.as_parts(text)}
                if isinstance(text := each["content"], str)
                else each
                for each in messages
            ]
        return self._template.render(messages, chat.tools, variables, **options)

    def _render_with_images(
        self, placeholder: Placeholder, variables: dict[str, Any], chat: Chat, *, param: str, **options: Any
    ) -> str:
        marks = [mark for message in chat.messages for mark in image_marks.marks_in(message["content"])]
        for roles in _ROLES_WITH_PARTS:
            messages = [
                each
                | {"content": image_marks.as_content(each["content"], placeholder, each["role"] in roles)}
                for each in chat.messages
            ]
            try:
                prompt = self._render(variables, replace(chat, messages=messages), param=param, **options)
            except ApiError:
                if not roles:
                    raise
            else:
                if len(texts := prompt.split(placeholder.token)) == len(marks) + 1:
                    return "".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True))
        raise invalid(param, "This model's chat template would leave out an image, or repeat one.")
