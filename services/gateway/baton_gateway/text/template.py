"""The chat template, rendered by transformers in its sandbox."""

import logging
import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from baton_gateway.errors import ApiError, invalid, quoted
from baton_wire.folder import read_object, read_text
from baton_wire.settings import StartupError

log = logging.getLogger(__name__)

# Arguments of the renderer itself, which a client's variables must not replace.
_RESERVED = frozenset(
    {
        "add_generation_prompt", "chat_template", "compiled_template", "continue_final_message",
        "conversations", "documents", "messages", "return_assistant_tokens_mask", "self", "tools",
    }
)  # fmt: skip


def find_sources(folder: Path, flag: str | None) -> dict[str, str]:
    """Templates by name: `default`, and for some models `tool_use`."""
    if flag is not None:
        if os.path.isfile(flag):  # noqa: PTH113 (Path.is_file raises on a template that is too long for a name)
            return {"default": read_text(Path(flag))}
        if "{" not in flag:
            raise StartupError(f"--chat-template {quoted(flag)} is neither a file nor a Jinja template.")
        return {"default": flag}
    if (path := folder / "chat_template.jinja").exists():
        others = {other.stem: read_text(other) for other in folder.glob("additional_chat_templates/*.jinja")}
        return others | {"default": read_text(path)}
    for file in ("chat_template.json", "tokenizer_config.json"):
        match read_object(folder / file).get("chat_template"):
            case str(source):
                return {"default": source}
            case list(entries):
                return {entry["name"]: entry["template"] for entry in entries}
    return {}


def _join_opening_system_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Clients often send two: `instructions` or a system message, and then a developer message."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    text = "\n\n".join(message["content"] for message in opening)
    return [{"role": "system", "content": text}, *messages[len(opening) :]]


class ChatTemplate:
    def __init__(self, sources: dict[str, str], named_tokens: dict[str, str]):
        self._sources = sources
        self._named_tokens = named_tokens
        self.source = "\n".join(sources[name] for name in sorted(sources))
        for source in sources.values():
            try:
                render_jinja_template([], chat_template=source)
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(
                    f"The chat template is broken at line {error.lineno}: {error.message}"
                ) from None
        shown = {role: self._shows(role) for role in ("system", "tool")}
        self._dropped_roles = {role for role in shown if shown[role] is False}
        self._takes_one_system_message = not shown["system"]
        if "strftime_now" in self.source:
            log.warning(
                "The chat template prints the date, so the same messages make another prompt tomorrow. "
                'Fix it with chat_template_kwargs: for Llama 3, {"date_string": "26 Jul 2024"}.'
            )

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        param: str = "messages",
    ) -> str:
        if reserved := _RESERVED.intersection(variables):
            raise invalid("chat_template_kwargs", f"chat_template_kwargs cannot set {min(reserved)}.")
        if self._takes_one_system_message:
            messages = _join_opening_system_messages(messages)
        if dropped := self._dropped_roles.intersection(message["role"] for message in messages[1:]):
            raise invalid(
                param,
                f"This model's chat template would leave out a {min(dropped)} message that is not the first. "
                "Send its text as a user message.",
            )
        return self._render(messages, tools, variables, add_generation_prompt, param)

    def _render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        add_generation_prompt: bool,
        param: str,
    ) -> str:
        source = (tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise invalid(
                param,
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.",
            )
        variables = self._named_tokens | variables
        try:
            rendered = render_jinja_template(
                [messages],
                tools=list(tools) if tools else None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way on what it is given
            raise invalid(param, f"The chat template refused these messages: {str(error)[:500]}") from None
        return rendered[0][0]  # of the texts and their masks, the first text

    def _shows(self, role: str) -> bool | None:
        """Some templates skip a role that they do not expect in mid-conversation. Others refuse: `None`."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b"} | ({"tool_calls": [call]} if role == "tool" else {}),
            {"role": role, "content": "NEEDLE", "tool_call_id": call["id"]},
        ]
        with suppress(ApiError):
            return "NEEDLE" in self._render(messages, None, {}, True, "messages")
        return None
