"""The `/v1/responses` route. It stores no state, so each request carries its whole conversation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.content import Media
from baton_gateway.api.conversation import Conversation, Effort, Verbosity
from baton_gateway.api.foreign_fields import NeutralValues, aliases
from baton_gateway.api.formats import FormatKind, json_constraint
from baton_gateway.api.messages import Message
from baton_gateway.api.openai.responses_input import Item, added_tools, as_messages
from baton_gateway.api.openai.responses_reply import ResponsesReply, failed_stream
from baton_gateway.api.openai.responses_tools import (
    ClientTool,
    ResponsesToolChoice,
    ResponsesTools,
    as_functions,
    as_tool_choice,
)
from baton_gateway.api.prompts import CONTEXT_OVERFLOW
from baton_gateway.api.sampling import MaxTokens, RequestContext, SamplingBody, TopLogprobs, output_limit_of
from baton_gateway.api.tools import Tool, ToolMode, only_hosted_tools_error
from baton_gateway.api.turn import plan_turn
from baton_gateway.errors import ApiError, invalid
from baton_gateway.images.collector import ImageCollector
from baton_gateway.limits import MAX_MESSAGES


class ReasoningOptions(msgspec.Struct):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # ignored: the full reasoning is returned


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: FormatKind
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        **SamplingBody.REFUSED,
        "access_programs": (),
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "conversation": (),
        "image": (),
        "max_tool_calls": (),
        "previous_response_id": (),
        "prompt": (),
        "storage_routing": (),
        "truncation": ("disabled",),
    }
    ALIASES: ClassVar[Mapping[str, str]] = aliases("max_output_tokens")
    IGNORED: ClassVar[frozenset[str]] = SamplingBody.IGNORED | {"client_metadata"}  # Codex's

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    n: Literal[1] = 1
    include: list[str] = msgspec.field(default_factory=list)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    top_logprobs: TopLogprobs = 0
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    tools: ResponsesTools = msgspec.field(default_factory=list)
    tool_choice: ToolMode | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def text_format(self) -> TextFormat:
        return self.text.format or TextFormat("text")

    @property
    def offered_tools(self) -> ResponsesTools:
        return [tool for tool in self.tools if not tool.is_hosted]

    def find_images(self, images: ImageCollector) -> None:
        as_messages(self.items, Media(images))

    @property
    def output_limit(self) -> int | None:
        return output_limit_of(self.max_output_tokens, "max_output_tokens")

    @property
    def needs_grammar(self) -> bool:
        has_tools = bool(self.tools) or any(item.tools for item in self.items)
        return super().needs_grammar or self.text_format.type != "text" or has_tools

    def echoed(self) -> dict[str, Any]:
        """Return the fields of the request that its response repeats."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning,
            "text": {"format": self.text_format, "verbosity": self.text.verbosity or "medium"},
            "tool_choice": self.tool_choice,
            "tools": [tool.echoed() for tool in self.offered_tools],
            "top_logprobs": self.top_logprobs,
        }

    def refusal(self, error: ApiError, request_id: str, model: str) -> ApiError:
        """Report an overflow as a failed stream, since Codex compacts after that, and not after a 400."""
        if self.stream and error.code == CONTEXT_OVERFLOW:
            return failed_stream(error, request_id, model, self.echoed())
        return error


def _functions(body: ResponsesBody) -> list[tuple[ClientTool, Tool]]:
    """List the request's tools, and then those that its items add, each of them once."""
    own = as_functions(body.tools)
    added = dict(as_functions(added_tools(body.items), "input.tools"))
    for client_tool, _ in own:
        added.pop(client_tool, None)
    return [*own, *added.items()]


def prepare_response(body: ResponsesBody, context: RequestContext) -> ResponsesReply:
    if body.return_token_ids:
        raise invalid(
            "return_token_ids", "return_token_ids is for chat and completions only.", "unsupported_parameter"
        )
    text_format, functions = body.text_format, _functions(body)
    if body.tools and not (body.offered_tools or functions) and body.tool_choice != "none":
        raise only_hosted_tools_error(body.tools[0].type)
    instructions = [Message("system", body.instructions)] if body.instructions else []
    conversation = Conversation(
        messages=instructions + as_messages(body.items, Media.for_model(context.model.vision)),
        pictures=context.pictures,
        tools=[tool for _, tool in functions],
        variables=body.chat_template_kwargs,
        tool_choice=as_tool_choice(body.tool_choice, [tool for tool, _ in functions]),
        parallel_tool_calls=body.parallel_tool_calls,
        constraint=body.constraint(
            json_constraint("text.format", text_format.type, text_format.schema, text_format.strict, "schema")
        ),
        effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
        messages_param="input",
        effort_param="reasoning.effort",
    )
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    turn = plan_turn(body, context, conversation, body.top_logprobs if wants_logprobs else None)
    client_tools = {tool.function_name: tool for tool, _ in functions}
    return ResponsesReply(turn, client_tools, body.echoed())
