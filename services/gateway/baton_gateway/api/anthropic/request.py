"""The requests of Anthropic's `/v1/messages` and `/v1/messages/count_tokens` routes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.anthropic.reply import MessagesReply
from baton_gateway.api.conversation import Conversation, Effort
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.messages import CalledFunction, Content, Message, PastCall, not_text_error, text_of
from baton_gateway.api.prompts import encode_prompt
from baton_gateway.api.sampling import MaxTokens, RequestContext, SamplingBody, Stops, output_limit_of
from baton_gateway.api.tools import Function, Name, Tool, ToolMode, named_tool, only_hosted_tools_error
from baton_gateway.api.turn import plan_turn
from baton_gateway.errors import invalid, quoted, required
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS
from baton_gateway.model import ServedModel
from baton_gateway.notices import warn_once
from baton_gateway.parsers.grammar import OutputConstraint

_TOOL_MODES: Mapping[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Content = None
    is_error: bool | None = None


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class AnthropicTool(msgspec.Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        **SamplingBody.REFUSED,
        "container": (),
        "mcp_servers": ([],),
    }
    IGNORED: ClassVar[frozenset[str]] = SamplingBody.IGNORED | {
        "cache_control", "diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id",
    }  # fmt: skip

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older spelling of `output_config.format`
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: MaxTokens
    stop_sequences: Stops = msgspec.field(default_factory=list)
    n: Literal[1] = 1
    return_token_ids: Literal[False] = False

    @property
    def output_limit(self) -> int | None:
        return output_limit_of(self.max_tokens, "max_tokens")

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or bool(self.output_config.format or self.output_format or self.tools)

    @property
    def stops(self) -> list[str]:
        return [*super().stops, *filter(None, self.stop_sequences)]


def _messages(source: InputMessage, param: str) -> list[Message]:
    """Convert one message. Its `tool_result` blocks become the `tool` messages that templates expect."""
    if isinstance(source.content, str):
        return [Message(source.role, source.content)]
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(source.content):
        where = f"{param}.content[{index}]"
        if block.type == "text":
            texts.append(required(block.text, f"{where}.text"))
        elif block.type == "tool_result" and source.role == "user":
            text = ("Error: " if block.is_error else "") + text_of(block.content, f"{where}.content")
            results.append(Message("tool", text, tool_call_id=block.tool_use_id))
        elif block.type == "tool_use" and source.role == "assistant":
            function = CalledFunction(required(block.name, f"{where}.name"), block.input)
            calls.append(PastCall(function, block.id))
        elif block.type == "thinking" and source.role == "assistant":
            thoughts.append(block.thinking or "")
        elif block.type in ("tool_result", "tool_use", "thinking"):
            raise invalid(
                where, f"{where} is a {block.type} block, which a {source.role} message cannot have."
            )
        else:
            raise not_text_error(where, block.type)
    message = Message(source.role, "\n".join(texts), reasoning="\n".join(thoughts), tool_calls=calls)
    return [*results, message] if texts or not results else results


def _tools(body: CountTokensBody) -> list[Tool]:
    tools = []
    for index, tool in enumerate(body.tools):
        if tool.type in (None, "custom"):
            name = required(tool.name, f"tools[{index}].name")
            tools.append(Tool("function", Function(name, tool.description, tool.input_schema, tool.strict)))
        else:
            warn_once(f"Skipping a tool of type {quoted(tool.type or '')}: only Anthropic's models know it.")
    if body.tools and not tools and body.tool_choice.type != "none":
        raise only_hosted_tools_error(body.tools[0].type or "")
    return tools


def _conversation(body: CountTokensBody) -> Conversation:
    system = text_of(body.system, "system")
    messages = [Message("system", system)] if system else []
    for index, source in enumerate(body.messages):
        messages += _messages(source, f"messages[{index}]")
    choice = body.tool_choice
    effort: Effort | Literal[True] | None = body.output_config.effort
    if body.thinking:
        effort = "none" if body.thinking.type == "disabled" else effort or True
    spec = body.output_config.format or body.output_format
    constraint = OutputConstraint("output_config.format", spec.schema, strict=True) if spec else None
    return Conversation(
        messages=messages,
        tools=_tools(body),
        variables=body.chat_template_kwargs,
        tool_choice=_TOOL_MODES.get(choice.type) or named_tool(required(choice.name, "tool_choice.name")),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        constraint=body.constraint(constraint),
        effort=effort,
        continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        effort_param="thinking",
    )


def prepare_message(body: MessagesBody, context: RequestContext) -> MessagesReply:
    turn = plan_turn(body, context, _conversation(body))
    shows_thinking = body.thinking is None or body.thinking.display != "omitted"
    return MessagesReply(turn, body.max_tokens, shows_thinking)


def count_tokens(body: CountTokensBody, model: ServedModel, capacity: Capacity | None) -> dict[str, Any]:
    text = _conversation(body).render(model)
    token_ids = encode_prompt(text, model.tokenizer, None, "messages", add_special_tokens=False)
    return {"input_tokens": len(token_ids)}
