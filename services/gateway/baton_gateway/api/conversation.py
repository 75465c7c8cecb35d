"""Messages and tools, made into a prompt, a grammar and a parser. Every route that chats comes here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from baton_gateway.api.formats import Effort, NamedTool, Tool, ToolMode
from baton_gateway.api.messages import Message, for_template
from baton_gateway.api.prompts import empty_prompt
from baton_gateway.errors import invalid, quoted
from baton_gateway.model import ServedModel
from baton_gateway.notices import warn_once
from baton_gateway.parsers.formats import DEFAULT_TOOL_FORMAT
from baton_gateway.parsers.grammar import OutputConstraint, ReplyShape, build_grammar
from baton_gateway.parsers.reader import ReplyParser, ReplyReader
from baton_gateway.parsers.tools import Schemas

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Turn:
    text: str  # of the prompt
    grammar: str | None
    new_parser: Callable[[], ReplyParser]  # one for each choice
    continues: bool  # the reply goes on from text that the request gave


async def _read_reply(shape: ReplyShape, reader: ReplyReader) -> None:
    if shape.reasoning:
        await shape.reasoning.read(reader, shape.thinking)
    if shape.tools:
        await shape.tool_format.read(reader, shape.tools, only_at_start=shape.answer is not None)
    elif shape.reasoning and shape.reasoning.read_answer:
        await shape.reasoning.read_answer(reader)


def _escaped(message: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    by_model = ("content", "reasoning_content") if message["role"] == "assistant" else ()
    return {
        key: (model.reply_escaper if key in by_model else model.escaper).escape(value)
        for key, value in message.items()
    }


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    tool_choice: ToolMode | NamedTool = "none"
    parallel_tool_calls: bool = True
    answer: OutputConstraint | None = None
    effort: Effort | Literal[True] | None = None  # True asks for reasoning, and leaves open how much
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    date: str | None = None  # for a template that prints one, unless the variables set `now`
    messages_param: str = "messages"
    effort_param: str = "reasoning_effort"

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def past_call_ids(self) -> list[str | None]:
        return [call.id for message in self.messages for call in message.tool_calls or ()]

    def reads_clock(self, model: ServedModel) -> bool:
        """Whether the prompt depends on the day on which it is made."""
        variables = (model.settings.default_chat_template_kwargs or {}) | self.variables
        return model.prompter.template.prints_date and "now" not in variables

    def _needs_grammar(self, model: ServedModel) -> bool:
        """A model that was never taught tools makes up their names."""
        untaught = not model.prompter.knows_tools
        bound = self.tool_choice == "auto" and any(untaught or tool.function.strict for tool in self.tools)
        return bound or self.answer is not None or self.forces_call

    def render(self, model: ServedModel) -> str:
        return self._render(model, self._template_messages(model))

    def next_turn(self, model: ServedModel) -> Turn:
        tools, messages = self._callable_tools(model), self._template_messages(model)
        text = self._render(model, messages)
        begun = messages[-1]["content"] if self.continue_final_message else None
        shape = ReplyShape(
            answer=None if self.forces_call else self.answer,
            free_text=not self.forces_call and self.answer is None,
            tools=tools,
            strict_tools={tool.function.name for tool in self.tools if tool.function.strict},
            many_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
            tool_format=model.tool_format or DEFAULT_TOOL_FORMAT,
            reasoning=model.reasoning,
            thinking=model.reasoning.state_after(text, begun or "") if model.reasoning else "closed",
        )
        must_think = shape.thinking == "open" or (model.reasoning and model.reasoning.before_answer)
        if self.effort == "none" and must_think and not begun:
            raise invalid(
                self.effort_param, f"This model cannot switch reasoning off. Leave {self.effort_param} out."
            )
        return Turn(
            text,
            build_grammar(shape, model.tokenizer) if self._needs_grammar(model) else None,
            partial(ReplyParser, partial(_read_reply, shape), many_calls=shape.many_calls),
            continues=bool(begun),
        )

    def _template_messages(self, model: ServedModel) -> list[dict[str, Any]]:
        param = self.messages_param
        messages = [for_template(one, f"{param}[{number}]") for number, one in enumerate(self.messages)]
        if all(model.tokenizer.is_blank(one["content"]) and "tool_calls" not in one for one in messages):
            raise empty_prompt(param)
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
        )

    def _effort_variables(self, model: ServedModel) -> dict[str, Any]:
        if self.effort is None:
            return {}
        template = model.prompter.template
        variables: dict[str, Any] = dict.fromkeys(template.thinking_switches, self.effort != "none")
        if self.effort is True:
            variables |= {"reasoning_effort": "high"} if template.takes_no_effort else {}
        elif template.takes_no_effort if self.effort == "none" else template.takes_effort:
            variables["reasoning_effort"] = self.effort
        if not variables:
            warn_once(f"{self.effort_param} has no effect: this model's chat template has no such setting.")
        return variables

    def _callable_tools(self, model: ServedModel) -> Schemas:
        tools = {tool.function.name: tool.function.parameters or _NO_PARAMETERS for tool in self.tools}
        if len(tools) < len(self.tools):
            raise invalid("tools", "Two of the tools have the same name.")
        if isinstance(self.tool_choice, NamedTool):
            if (name := self.tool_choice.function.name) not in tools:
                raise invalid(
                    "tool_choice", f"tool_choice names {quoted(name)}, which is not among the tools."
                )
            return {name: tools[name]}
        if self.tool_choice == "required" and not tools:
            raise invalid("tool_choice", "tool_choice requires a call, but there are no tools.")
        switched_on = model.settings.enable_auto_tool_choice
        if self.tool_choice == "auto" and tools and not (switched_on and model.tool_format):
            cause, flag = (
                ("this model's chat template teaches an unknown format of tool calls", "--tool-call-parser")
                if switched_on
                else ("it is switched off", "--enable-auto-tool-choice")
            )
            raise invalid(
                "tool_choice",
                f'tool_choice "auto" is not available: {cause}. '
                f'Name a tool, use "required", or serve with {flag}.',
            )
        return {} if self.tool_choice == "none" else tools
