"""`/v1/responses`, without stored state: a request brings its whole conversation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from baton_gateway.api.body import parse_object
from baton_gateway.api.choices import Choices
from baton_gateway.api.conversation import CalledFunction, Content, Conversation, Message, PastCall, text_of
from baton_gateway.api.formats import (
    FormatKind,
    Function,
    FunctionName,
    Name,
    NamedTool,
    Tool,
    ToolMode,
    schema_of,
)
from baton_gateway.api.responses_reply import ResponsesReply
from baton_gateway.api.sampling import Context, PositiveCount, SamplingBody, TopLogprobs, plan_generation
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS


class Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    name: str | None = None
    arguments: str | None = None
    call_id: str | None = None
    output: Content = None


class FunctionTool(msgspec.Struct):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionChoice(msgspec.Struct):
    type: Literal["function"]
    name: Name


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: FormatKind
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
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
        "reasoning": ({},),
        "storage_routing": (),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    n: Literal[1] = 1
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = msgspec.field(
        default_factory=list
    )
    top_logprobs: TopLogprobs = 0
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolMode | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    metadata: dict[str, str] = msgspec.field(default_factory=dict)

    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def needs_grammar(self) -> bool:
        constrained = self.text.format is not None and self.text.format.type != "text"
        return constrained or self.tool_choice not in ("none", "auto")


def _required(item: Item, field: str, param: str) -> Any:
    if (value := getattr(item, field)) is None:
        raise invalid(f"{param}.{field}", f"{param}.{field} is required.", "missing_required_parameter")
    return value


def _messages(body: ResponsesBody) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, Message("user", body.input)]

    def assistant(*, without_text: bool) -> Message:
        """One turn's reasoning, text and calls are separate items here, but one message in a template."""
        if not messages or messages[-1].role != "assistant" or (without_text and messages[-1].content):
            messages.append(Message("assistant"))
        return messages[-1]

    for number, item in enumerate(body.input):
        param = f"input[{number}]"
        if item.type == "reasoning":
            assistant(without_text=True).reasoning = text_of(item.content, f"{param}.content")
        elif item.type == "function_call":
            arguments = parse_object(item.arguments or "{}", f"{param}.arguments")
            call = PastCall(CalledFunction(_required(item, "name", param), arguments), item.call_id)
            turn = assistant(without_text=False)
            turn.tool_calls = [*(turn.tool_calls or ()), call]
        elif item.type == "function_call_output":
            output = text_of(_required(item, "output", param), f"{param}.output")
            messages.append(Message("tool", output, tool_call_id=item.call_id))
        else:
            text = text_of(_required(item, "content", param), f"{param}.content")
            if (role := _required(item, "role", param)) == "assistant":
                assistant(without_text=True).content = text
            else:
                messages.append(Message(role, text))
    return messages


def prepare_response(body: ResponsesBody, context: Context) -> ResponsesReply:
    if body.return_token_ids:
        raise invalid(
            "return_token_ids", "return_token_ids is for chat and completions only.", "unsupported_parameter"
        )
    text_format = body.text.format or TextFormat("text")
    choice = body.tool_choice
    turn = Conversation(
        _messages(body),
        [Tool("function", Function(tool.name, tool.description, tool.parameters)) for tool in body.tools],
        body.chat_template_kwargs,
        NamedTool("function", FunctionName(choice.name)) if isinstance(choice, FunctionChoice) else choice,
        body.parallel_tool_calls,
        schema_of(text_format.type, text_format.schema, "text.format.schema"),
        messages_param="input",
        schema_param="text.format",
    ).next_turn(context)
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    generation = plan_generation(
        body,
        context,
        [turn.prompt],
        prompt_param="input",
        max_tokens=body.max_output_tokens,
        max_tokens_param="max_output_tokens",
        logprobs=body.top_logprobs if wants_logprobs else None,
        grammar=turn.grammar,
    )
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "temperature": generation.sampling.temperature,
        "text": {"format": text_format},
        "tool_choice": body.tool_choice,
        "tools": body.tools,
        "top_logprobs": body.top_logprobs,
        "top_p": generation.sampling.top_p,
    }
    choices = Choices(generation, context.model, body.stops, starts_text=True)
    return ResponsesReply(body, context.model, choices, turn.new_parser(), echoed)
