"""Finds the chat template, and renders it in transformers' Jinja sandbox."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from baton_config.model_files import read_object, read_text
from baton_config.settings import StartupError
from baton_gateway.errors import ApiError, invalid, quoted

# transformers cannot pass functions to a template, so this macro shadows its `strftime_now` to fix the date.
# `strftime_texts` gives it the text of each strftime directive that the template contains.
_FIXED_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, text in strftime_texts.items() %}"
    "{% set date.text = date.text.replace(directive, text) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_DIRECTIVE = re.compile(r"(?<!\{)%[-_^0]?[A-Za-z]")
_TIME_OF_DAY = "HIMSRTXcklprs"  # the letters of the directives that print a time
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# Arguments of the renderer itself, which a client's variables must not replace.
_RESERVED = frozenset(
    {
        "add_generation_prompt", "chat_template", "compiled_template", "continue_final_message",
        "conversations", "documents", "messages", "return_assistant_tokens_mask", "self", "tools",
    }
)  # fmt: skip


def find_sources(folder: Path, flag: str | None) -> dict[str, str]:
    """Return the model's chat templates by name: `default`, and for some models `tool_use`."""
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


def _strftime_texts(directives: set[str], now: Any) -> dict[str, str]:
    try:
        date = datetime.fromisoformat(now)
        return {directive: date.strftime(directive) for directive in directives}
    except (TypeError, ValueError):
        message = 'chat_template_kwargs.now must be a date such as "2025-07-26".'
        raise invalid("chat_template_kwargs", message) from None


def _nearest_effort(effort: str, taken: list[str]) -> str:
    """Return the nearest of the levels that a template takes, and of two equally near ones the higher."""
    return min(reversed(taken), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))


class ChatTemplate:
    def __init__(self, sources: dict[str, str], named_tokens: dict[str, str]):
        self._sources = sources
        self._named_tokens = named_tokens
        self.source = "\n".join(sources[name] for name in sorted(sources))
        self.prints_date = "strftime_now" in self.source
        self._directives = set(_DIRECTIVE.findall(self.source))
        for source in sources.values():
            try:
                render_jinja_template([], chat_template=source)
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(
                    f"The chat template is broken at line {error.lineno}: {error.message}"
                ) from None
        self._nearest_efforts: dict[str, str] = {}
        # The variables that switch reasoning on and off. `thinking` is Granite's.
        self.thinking_switches = [
            name
            for name in ("enable_thinking", "thinking")
            if self._probe({name: True}) != self._probe({name: False})
        ]
        switched_on = dict.fromkeys(self.thinking_switches, True)
        prompts = {effort: self._probe(switched_on | {"reasoning_effort": effort}) for effort in _EFFORTS}
        self.takes_effort = len(set(prompts.values())) > 1
        names_none = '"none"' in self.source or "'none'" in self.source
        self.takes_effort_none = (
            self.takes_effort and names_none and self._probe({"reasoning_effort": "none"}) is not None
        )
        if taken := [effort for effort in _EFFORTS if prompts[effort] is not None]:
            self._nearest_efforts = {effort: _nearest_effort(effort, taken) for effort in _EFFORTS}

    def now(self) -> str:
        """Return today's date in ISO 8601's basic form, with the time only if the template prints it."""
        prints_time = any(directive[-1] in _TIME_OF_DAY for directive in self._directives)
        return datetime.now().strftime("%Y%m%dT%H%M%S" if prints_time else "%Y%m%d")

    def _probe(self, variables: dict[str, Any]) -> str | None:
        """Return the prompt of a short question, or None if the template refuses these variables."""
        try:
            return self.render([{"role": "user", "content": "q"}], None, variables | {"now": "2025-07-26"})
        except ApiError:
            return None

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        param: str = "messages",
    ) -> str:
        if reserved := _RESERVED.intersection(variables):
            raise invalid("chat_template_kwargs", f"chat_template_kwargs cannot set {min(reserved)}.")
        source = (tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            message = (
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            )
            raise invalid(param, message)
        if self.prints_date and "now" in variables:
            source = _FIXED_CLOCK_MACRO + source
            variables = variables | {"strftime_texts": _strftime_texts(self._directives, variables["now"])}
        variables = self._named_tokens | variables
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = self._nearest_efforts.get(effort, effort)
        try:
            rendered = render_jinja_template(
                [messages],
                tools=list(tools) if tools else None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way on what it is given
            raise invalid(param, f"The chat template refused these messages: {str(error)[:500]}") from None
        return rendered[0][0]  # transformers returns a batch of texts, and their masks
