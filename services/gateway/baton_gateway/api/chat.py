"""`/v1/chat/completions`."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from baton_gateway.api.choices import Choices, Step, logprob_entry
from baton_gateway.api.conversation import Conversation, Message, Turn
from baton_gateway.api.formats import NamedTool, ResponseFormat, Tool, ToolMode
from baton_gateway.api.reply import ChoicesReply
from baton_gateway.api.sampling import Context, PositiveCount, SamplingBody, TopLogprobs, plan_generation
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS
from baton_gateway.model import ServedModel
from baton_gateway.parsers.pieces import Reasoning

Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class ChatBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.REFUSED,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Messages
    max_completion_tokens: PositiveCount | None = None
    max_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    response_format: ResponseFormat | None = None
    tools: Tools = msgspec.field(default_factory=list)
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def needs_grammar(self) -> bool:
        constrained = self.response_format is not None and self.response_format.type != "text"
        return constrained or self.tool_choice not in ("none", "auto")


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def prepare_chat(body: ChatBody, context: Context) -> "ChatReply":
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    turn = Conversation(
        body.messages,
        body.tools,
        body.chat_template_kwargs,
        body.tool_choice,
        body.parallel_tool_calls,
        body.response_format.schema() if body.response_format else None,
    ).next_turn(context)
    generation = plan_generation(
        body,
        context,
        [turn.prompt],
        prompt_param="messages",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        max_tokens_param="max_completion_tokens" if body.max_completion_tokens else "max_tokens",
        logprobs=body.top_logprobs if body.logprobs else None,
        grammar=turn.grammar,
    )
    return ChatReply(
        body, context.model, Choices(generation, context.model, body.stops, starts_text=True), turn
    )


class ChatReply(ChoicesReply):
    KIND = "chat.completion"
    CHUNK_KIND = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, choices: Choices, turn: Turn):
        super().__init__(body, model, choices)
        self._prompt = turn.prompt
        self._logprobs = body.logprobs
        self._parsers = [turn.new_parser() for _ in range(body.n)]
        self._calls = [0] * body.n
        self._begun: set[int] = set()

    def whole(self, steps: list[Step]) -> dict[str, Any]:
        return super().whole(steps) | ({"prompt_token_ids": self._prompt} if self._token_ids else {})

    def _whole_choice(self, steps: list[Step]) -> dict[str, Any]:
        said = self._parse(steps[-1], "".join([step.text for step in steps]))
        for call in said.get("tool_calls", ()):
            del call["index"]
        message = {
            "role": "assistant",
            "content": None if "tool_calls" in said else "",
            "refusal": None,
        } | said
        return self._choice(steps, "message", message)

    def _chunk_choice(self, step: Step) -> dict[str, Any]:
        delta = self._parse(step, step.text)
        if step.choice.index not in self._begun:
            self._begun.add(step.choice.index)
            delta = {"role": "assistant", "content": ""} | delta
        return self._choice([step], "delta", delta)

    def _parse(self, last: Step, text: str) -> dict[str, Any]:
        index = last.choice.index
        pieces = self._parsers[index].push(text)
        if last.finish:
            pieces += self._parsers[index].flush()
        said: dict[str, Any] = {}
        for piece in pieces:
            if isinstance(piece, str):
                said["content"] = said.get("content", "") + piece
            elif isinstance(piece, Reasoning):
                # Clients are split between the two names.
                said["reasoning"] = said["reasoning_content"] = said.get("reasoning", "") + piece.text
            else:
                function = {"name": piece.name, "arguments": piece.arguments}
                call = {
                    "index": self._calls[index],
                    "id": new_call_id(),
                    "type": "function",
                    "function": function,
                }
                said.setdefault("tool_calls", []).append(call)
                self._calls[index] += 1
        return said

    def _choice(self, steps: list[Step], key: str, said: dict[str, Any]) -> dict[str, Any]:
        last = steps[-1]
        logprobs = None
        if self._logprobs:
            logprobs = {
                "content": [logprob_entry(self._model.tokenizer, step.token) for step in steps if step.token],
                "refusal": None,
            }
        finish = "tool_calls" if last.finish == "stop" and self._calls[last.choice.index] else last.finish
        return {"index": last.choice.index, key: said, "logprobs": logprobs, "finish_reason": finish}
