"""The `/v1/responses` route. It stores no state, so each request carries its whole conversation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.conversation import Conversation, Effort
from baton_gateway.api.foreign_fields import NeutralValues, aliases
from baton_gateway.api.formats import FormatKind, json_constraint
from baton_gateway.api.messages import CalledFunction, Content, Message, PastCall, text_of
from baton_gateway.api.openai.responses_reply import ResponsesReply
from baton_gateway.api.openai.responses_tools import CUSTOM_KEY, ClientTool, ResponsesTool, as_functions
from baton_gateway.api.sampling import MaxTokens, RequestContext, SamplingBody, TopLogprobs, output_limit_of
from baton_gateway.api.tools import Name, ToolMode, named_tool, only_hosted_tools_error
from baton_gateway.api.turn import plan_turn
from baton_gateway.errors import invalid, required
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS

ItemKind = Literal[
    "message", "reasoning", "function_call", "function_call_output", "custom_tool_call",
    "custom_tool_call_output",
]  # fmt: skip


class Item(msgspec.Struct):
    type: ItemKind | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    call_id: str | None = None
    output: Content = None


class FunctionChoice(msgspec.Struct):
    type: Literal["function", "custom"]
    name: Name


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
    verbosity: Literal["medium"] | None = None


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

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    n: Literal[1] = 1
    include: list[str] = msgspec.field(default_factory=list)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    top_logprobs: TopLogprobs = 0
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolMode | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def output_limit(self) -> int | None:
        return output_limit_of(self.max_output_tokens, "max_output_tokens")

    @property
    def needs_grammar(self) -> bool:
        constrained = self.text.format is not None and self.text.format.type != "text"
        return super().needs_grammar or constrained or bool(self.tools)


def _messages(body: ResponsesBody) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, Message("user", body.input)]

    def assistant(*, without_text: bool) -> Message:
        """Return the message to add to: a template takes a turn's reasoning, text and calls as one."""
        if not messages or messages[-1].role != "assistant" or (without_text and messages[-1].content):
            messages.append(Message("assistant"))
        return messages[-1]

    for index, item in enumerate(body.input):
        param = f"input[{index}]"
        if item.type == "reasoning":
            assistant(without_text=True).reasoning = text_of(item.content or item.summary, f"{param}.content")
        elif item.type in ("function_call", "custom_tool_call"):
            name = ClientTool(required(item.name, f"{param}.name"), item.namespace).function_name
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_KEY: item.input or ""}
            turn = assistant(without_text=False)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(PastCall(CalledFunction(name, arguments), item.call_id))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = text_of(item.output, f"{param}.output")
            messages.append(Message("tool", output, tool_call_id=item.call_id))
        else:
            text = text_of(required(item.content, f"{param}.content"), f"{param}.content")
            if (role := required(item.role, f"{param}.role")) == "assistant":
                assistant(without_text=True).content = text
            else:
                messages.append(Message(role, text))
    return messages


def prepare_response(body: ResponsesBody, context: RequestContext) -> ResponsesReply:
    if body.return_token_ids:
        raise invalid(
            "return_token_ids", "return_token_ids is for chat and completions only.", "unsupported_parameter"
        )
    text_format = body.text.format or TextFormat("text")
    choice, functions = body.tool_choice, as_functions(body.tools)
    offered = [tool for tool in body.tools if not tool.is_hosted]
    if body.tools and not offered and choice != "none":
        raise only_hosted_tools_error(body.tools[0].type)
    conversation = Conversation(
        messages=_messages(body),
        tools=[tool for _, tool in functions],
        variables=body.chat_template_kwargs,
        tool_choice=named_tool(choice.name) if isinstance(choice, FunctionChoice) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        constraint=body.constraint(
            json_constraint("text.format", text_format.type, text_format.schema, text_format.strict, "schema")
        ),
        effort=body.reasoning.effort,
        messages_param="input",
        effort_param="reasoning.effort",
    )
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    turn = plan_turn(body, context, conversation, body.top_logprobs if wants_logprobs else None)
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": body.reasoning,
        "text": {"format": text_format},
        "tool_choice": body.tool_choice,
        "tools": [tool.echoed() for tool in offered],
        "top_logprobs": body.top_logprobs,
    }
    client_tools = {tool.function_name: tool for tool, _ in functions}
    return ResponsesReply(turn, client_tools, echoed)
