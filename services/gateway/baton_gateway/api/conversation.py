"""Turns messages and tools into a prompt, a grammar and a reply parser, for every chat route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from baton_gateway.api.content import Media
from baton_gateway.api.messages import Message, for_template
from baton_gateway.api.prompts import empty_prompt_error
from baton_gateway.api.tools import AllowedTools, NamedTool, Tool, ToolChoice, ToolMode
from baton_gateway.errors import invalid, quoted
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel
from baton_gateway.notices import warn_once
from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT
from baton_gateway.parsers.grammar import OutputConstraint, ReplyShape, build_grammar
from baton_gateway.parsers.reader import ReplyParser
from baton_gateway.parsers.tools import ToolSchemas
from baton_gateway.text import image_marks

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

_VERBOSITY_HINTS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class RenderedTurn:
    text: str  # the prompt
    pictures: list[Picture]  # in the order in which it holds them
    grammar: str | None
    new_parser: Callable[[], ReplyParser]  # each choice needs its own
    is_continuation: bool  # the reply continues text that the request supplied


def _escaped(message: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    model_written = ("content", "reasoning_content") if message["role"] == "assistant" else ()
    escaped = {}
    for key, value in message.items():
        escape = (model.reply_escaper if key in model_written else model.escaper).escape
        # A template may join the texts around an image, so each is escaped as if more could follow it.
        escaped[key] = image_marks.map_texts(value, escape) if key == "content" else escape(value)
    return escaped


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    pictures: Sequence[Picture] = ()  # of the messages' images, in the order of their marks
    tools: list[Tool] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    tool_choice: ToolChoice = "none"
    parallel_tool_calls: bool = True
    constraint: OutputConstraint | None = None
    effort: Effort | Literal[True] | None = None  # True enables reasoning without choosing an effort
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    date: str | None = None  # for a template that prints the date, unless the variables set `now`
    messages_param: str = "messages"
    effort_param: str = "reasoning_effort"

    @property
    def _tool_mode(self) -> ToolMode:
        choice = self.tool_choice
        return (
            "required"
            if isinstance(choice, NamedTool)
            else choice.mode
            if isinstance(choice, AllowedTools)
            else choice
        )

    @property
    def forces_call(self) -> bool:
        return self._tool_mode == "required"

    @property
    def past_call_ids(self) -> list[str | None]:
        return [call.id for message in self.messages for call in message.tool_calls or ()]

    def depends_on_date(self, model: ServedModel) -> bool:
        variables = (model.settings.default_chat_template_kwargs or {}) | self.variables
        return model.template.prints_date and "now" not in variables

    def _needs_grammar(self, model: ServedModel) -> bool:
        # A model that was not trained on tools invents their names, so a grammar restricts those too.
        is_strict = any(tool.function.strict or not model.prompter.knows_tools for tool in self.tools)
        limits_calls = is_strict if self.tool_choice == "auto" else self.tool_choice != "none"
        return self.constraint is not None or limits_calls

    def render(self, model: ServedModel) -> str:
        return self._with_images(self._render(model, self._template_messages(model)))

    def next_turn(self, model: ServedModel) -> RenderedTurn:
        tools, messages = self._callable_tools(model), self._template_messages(model)
        text = self._render(model, messages)
        prefix = messages[-1]["content"] if self.continue_final_message else None
        shape = ReplyShape(
            constraint=None if self.forces_call else self.constraint,
            free_text=not self.forces_call and self.constraint is None,
            tools=tools,
            strict_tools={tool.function.name for tool in self.tools if tool.function.strict},
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
            tool_format=model.tool_format or DEFAULT_TOOL_FORMAT,
            reasoning=model.reasoning,
            thinking=model.reasoning.state_after(text, prefix or "") if model.reasoning else "closed",
        )
        must_think = shape.thinking == "open" or (model.reasoning and model.reasoning.before_answer)
        if self.effort == "none" and must_think and not prefix:
            raise invalid(
                self.effort_param, f"This model cannot switch reasoning off. Leave {self.effort_param} out."
            )
        return RenderedTurn(
            self._with_images(text),
            [self.pictures[index] for index in image_marks.indices_in(text)] if self.pictures else [],
            build_grammar(shape, model.tokenizer) if self._needs_grammar(model) else None,
            partial(ReplyParser, shape.read, parallel_calls=shape.parallel_calls),
            is_continuation=bool(prefix),
        )

    def _with_images(self, prompt: str) -> str:
        """Write each image's tokens in place of its mark."""
        if not self.pictures:
            return prompt
        return image_marks.replace_marks(prompt, lambda index: self.pictures[index].layout.text)

    def _template_messages(self, model: ServedModel) -> list[dict[str, Any]]:
        param = self.messages_param
        messages = for_template(self.messages, param, Media.for_model(model.vision))
        if all(model.tokenizer.is_blank(each["content"]) and "tool_calls" not in each for each in messages):
            raise empty_prompt_error(param)
        if hint := _VERBOSITY_HINTS.get(self.verbosity or ""):
            if messages[0]["role"] == "system":
                messages[0]["content"] += f"\n\n{hint}"
            else:
                messages.insert(0, {"role": "system", "content": hint})
        return [_escaped(message, model) for message in messages]

    def _render(self, model: ServedModel, messages: list[dict[str, Any]]) -> str:
        if self.continue_final_message and (self.add_generation_prompt or "tool_calls" in messages[-1]):
            raise invalid(
                "continue_final_message",
                "continue_final_message goes on with the last message's text, so that message can have "
                "no calls, and add_generation_prompt cannot be true.",
            )
        return model.prompter.prompt(
            messages,
            model.escaper.escape([tool.for_template() for tool in self.tools]),
            ({"now": self.date} if self.date else {})
            | (model.settings.default_chat_template_kwargs or {})
            | self._effort_variables(model)
            | model.escaper.escape(self.variables),
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            param=self.messages_param,
            placeholder=model.vision.processor.placeholder if model.vision and self.pictures else None,
        )

    def _effort_variables(self, model: ServedModel) -> dict[str, Any]:
        if self.effort is None:
            return {}
        template = model.template
        variables: dict[str, Any] = dict.fromkeys(template.thinking_switches, self.effort != "none")
        if self.effort is True:
            variables |= {"reasoning_effort": "high"} if template.takes_effort_none else {}
        elif template.takes_effort_none if self.effort == "none" else template.takes_effort:
            variables["reasoning_effort"] = self.effort
        if not variables:
            warn_once(f"{self.effort_param} has no effect: this model's chat template has no such setting.")
        return variables

    def _callable_tools(self, model: ServedModel) -> ToolSchemas:
        tools = {tool.function.name: tool.function.parameters or _NO_PARAMETERS for tool in self.tools}
        if len(tools) < len(self.tools):
            raise invalid("tools", "Two of the tools have the same name.")
        if not isinstance(choice := self.tool_choice, str):
            names = (choice.name,) if isinstance(choice, NamedTool) else choice.names
            if unknown := [name for name in names if name not in tools]:
                message = f"tool_choice names {quoted(unknown[0])}, which is not among the tools."
                raise invalid("tool_choice", message)
            tools = {name: tools[name] for name in names}
        if self.forces_call and not tools:
            raise invalid("tool_choice", "tool_choice requires a call, but there are no tools.")
        is_enabled = model.settings.enable_auto_tool_choice
        if self._tool_mode == "auto" and tools and not (is_enabled and model.tool_format):
            cause, flag = (
                ("this model's chat template teaches an unknown format of tool calls", "--tool-call-parser")
                if is_enabled
                else ("it is switched off", "--enable-auto-tool-choice")
            )
            raise invalid(
                "tool_choice",
                f'tool_choice "auto" is not available: {cause}. '
                f'Name a tool, use "required", or serve with {flag}.',
            )
        return {} if self.tool_choice == "none" else tools
