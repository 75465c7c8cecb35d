"""The requests of Anthropic's `/v1/messages` and `/v1/messages/count_tokens` routes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.anthropic.blocks import InputMessage, as_messages, system_text
from baton_gateway.api.anthropic.reply import MessagesReply
from baton_gateway.api.content import Content, Media
from baton_gateway.api.conversation import Conversation, Effort
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.messages import Message
from baton_gateway.api.prompts import encode_prompt
from baton_gateway.api.sampling import MaxTokens, RequestContext, SamplingBody, Stops, output_limit_of
from baton_gateway.api.tools import Function, Name, NamedTool, Tool, ToolMode, only_hosted_tools_error
from baton_gateway.api.turn import plan_turn
from baton_gateway.errors import quoted, required
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.pictures import Picture
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS
from baton_gateway.model import ServedModel
from baton_gateway.notices import warn_once
from baton_gateway.parsers.grammar import OutputConstraint

_TOOL_MODES: Mapping[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class AnthropicTool(msgspec.Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextManagement(msgspec.Struct):
    edits: list[dict[str, Any]] = msgspec.field(default_factory=list)


class CountTokensBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        **SamplingBody.REFUSED,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }
    IGNORED: ClassVar[frozenset[str]] = SamplingBody.IGNORED | {
        "betas", "billing_policy", "cache_control", "diagnostics", "fallback_credit_token", "fallbacks",
        "inference_geo", "resumption", "server_timeout_minutes", "speed", "user_profile_id", "workspace_id",
    }  # fmt: skip

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older spelling of `output_config.format`
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def chat_messages(self, media: Media) -> list[Message]:
        system = system_text(self.system, media)
        return ([Message("system", system)] if system else []) + list(as_messages(self.messages, media))

    def find_images(self, images: ImageCollector) -> None:
        self.chat_messages(Media(images))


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


def _tools(body: CountTokensBody) -> list[Tool]:
    tools = []
    for index, tool in enumerate(body.tools):
        if tool.type in (None, "custom"):
            name = required(tool.name, f"tools[{index}].name")
            examples = [
                f"Example: {msgspec.json.encode(each).decode()}" for each in tool.input_examples or ()
            ]
            description = "\n".join(filter(None, (tool.description, *examples))) or tool.description
            tools.append(Tool("function", Function(name, description, tool.input_schema, tool.strict)))
        else:
            warn_once(f"Skipping a tool of type {quoted(tool.type or '')}: only Anthropic's models know it.")
    if body.tools and not tools and body.tool_choice.type != "none":
        raise only_hosted_tools_error(body.tools[0].type or "")
    return tools


def _conversation(body: CountTokensBody, model: ServedModel, pictures: Sequence[Picture]) -> Conversation:
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in body.context_management.edits):
        warn_once("context_management has no effect: Baton passes the whole conversation to the model.")
    messages = body.chat_messages(Media.for_model(model.vision))
    choice = body.tool_choice
    effort: Effort | Literal[True] | None = body.output_config.effort
    for message in body.messages:
        effort = (message.output_config and message.output_config.effort) or effort
    if body.thinking:
        effort = "none" if body.thinking.type == "disabled" else effort or True
    spec = body.output_config.format or body.output_format
    constraint = OutputConstraint("output_config.format", spec.schema, strict=True) if spec else None
    return Conversation(
        messages=messages,
        pictures=pictures,
        tools=_tools(body),
        variables=body.chat_template_kwargs,
        tool_choice=_TOOL_MODES.get(choice.type) or NamedTool(required(choice.name, "tool_choice.name")),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        constraint=body.constraint(constraint),
        effort=effort,
        continue_final_message=any(
            last.role == "assistant" and not last.tool_calls for last in messages[-1:]
        ),
        effort_param="thinking",
    )


def prepare_message(body: MessagesBody, context: RequestContext) -> MessagesReply:
    turn = plan_turn(body, context, _conversation(body, context.model, context.pictures))
    shows_thinking = body.thinking is None or body.thinking.display != "omitted"
    return MessagesReply(turn, body.output_limit, shows_thinking)


def count_tokens(
    body: CountTokensBody, model: ServedModel, capacity: Capacity | None, pictures: Sequence[Picture]
) -> dict[str, Any]:
    text = _conversation(body, model, pictures).render(model)
    token_ids = encode_prompt(
        text, model.tokenizer, None, "messages", add_special_tokens=False, has_images=bool(pictures)
    )
    return {"input_tokens": len(token_ids)}
