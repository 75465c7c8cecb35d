"""Messages and tools, made into a prompt, a grammar and a parser. Chat and responses both come here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from baton_gateway.api.body import parse_object
from baton_gateway.api.formats import NamedTool, Tool, ToolMode
from baton_gateway.api.prompts import empty_prompt, encode_prompt
from baton_gateway.api.sampling import Context
from baton_gateway.errors import invalid, quoted
from baton_gateway.model import ServedModel
from baton_gateway.parsers.grammar import Shape, build_grammar
from baton_gateway.parsers.llama3_json import BareCalls
from baton_gateway.parsers.pieces import FirstCallOnly, Parser, PlainText
from baton_gateway.parsers.reasoning import ReasoningParser, thinking_after
from baton_gateway.parsers.tools import Schemas

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[Part | str] | None


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for number, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif (text := part.refusal if part.type == "refusal" else part.text) is not None:
            texts.append(text)
        else:
            where = f"{param}[{number}]"
            raise invalid(
                where, f"Baton takes text only, and {where} (of type {quoted(part.type)}) has none."
            )
    return "\n".join(texts)


def _for_template(message: Message, param: str) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", f"{param}.content is required.", "missing_required_parameter")
    calls = []
    for number, call in enumerate(message.tool_calls or ()):
        arguments = call.function.arguments or {}
        if isinstance(arguments, str):
            arguments = parse_object(arguments, f"{param}.tool_calls[{number}].function.arguments")
        calls.append(
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": arguments},
            }
        )
    # Templates ask whether a key is there, not whether it is empty.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content, f"{param}.content"),
    } | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    grammar: str | None
    new_parser: Callable[[], Parser]  # one for each choice


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]
    tool_choice: ToolMode | NamedTool = "none"
    parallel_tool_calls: bool = True
    schema: dict[str, Any] | None = None
    messages_param: str = "messages"
    schema_param: str = "response_format"

    def render(self, model: ServedModel, *, add_generation_prompt: bool = True) -> str:
        param = self.messages_param
        messages = [
            _for_template(message, f"{param}[{number}]") for number, message in enumerate(self.messages)
        ]
        if all(
            model.tokenizer.is_blank(message["content"]) and "tool_calls" not in message
            for message in messages
        ):
            raise empty_prompt(param)
        tools = msgspec.to_builtins(self.tools) or None
        return model.template.render(
            messages, tools, self.variables, add_generation_prompt=add_generation_prompt, param=param
        )

    def next_turn(self, context: Context) -> Turn:
        model = context.model
        tools = self._callable_tools(model)
        text = self.render(model)
        limit = context.capacity.context_limit
        prompt = encode_prompt(text, model.tokenizer, limit, self.messages_param, add_special_tokens=False)
        thinking = thinking_after(text) if model.reasons else "closed"
        forced = self.tool_choice not in ("none", "auto")
        grammar = None
        if forced or self.schema is not None:
            shape = Shape(
                answer=None if forced else self.schema,
                tools=tools,
                many_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
                arguments_key=model.tool_format.arguments_key if model.tool_format else "arguments",
            )
            grammar = build_grammar(
                shape, thinking, model.tokenizer.added, "tools" if forced else self.schema_param
            )

        def new_parser() -> Parser:
            parser: Parser = PlainText()
            if tools:
                # A grammar makes every model write its calls as bare JSON.
                parser = (
                    model.tool_format.parser(tools) if model.tool_format and not grammar else BareCalls(tools)
                )
                if not self.parallel_tool_calls:
                    parser = FirstCallOnly(parser)
            return parser if thinking == "closed" else ReasoningParser(thinking, parser)

        return Turn(prompt, grammar, new_parser)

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
            raise invalid("tool_choice", 'tool_choice is "required", but there are no tools.')
        if self.tool_choice == "auto" and tools and not (model.auto_tool_choice and model.tool_format):
            cause, flag = (
                ("this model's chat template shows no known format of tool calls", "--tool-call-parser")
                if model.auto_tool_choice
                else ("it is switched off", "--enable-auto-tool-choice")
            )
            raise invalid(
                "tool_choice",
                f'tool_choice "auto" is not available: {cause}. '
                f'Name a tool, use "required", or serve with {flag}.',
            )
        return {} if self.tool_choice == "none" else tools
