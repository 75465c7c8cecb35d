"""`/v1/chat/completions`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from baton_gateway.api.call_ids import CallIds
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.conversation import Conversation
from baton_gateway.api.fingerprints import date_of
from baton_gateway.api.formats import Effort, NamedTool, ResponseFormat, Tool, ToolMode
from baton_gateway.api.messages import Message
from baton_gateway.api.reply import ChoicesReply, PlannedTurn
from baton_gateway.api.sampling import (
    ChoicesBody,
    PositiveCount,
    RequestContext,
    SamplingBody,
    TopLogprobs,
    alternatives,
    encode_text,
    plan_generation,
)
from baton_gateway.errors import invalid
from baton_gateway.limits import MAX_MESSAGES, MAX_TOOLS
from baton_gateway.model import ServedModel
from baton_gateway.parsers.pieces import Arguments, Call, Reasoning

Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class ChatBody(ChoicesBody, kw_only=True):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.REFUSED,
        "add_special_tokens": (False,),
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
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
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def has_max_tokens(self) -> bool:
        return bool(self.max_completion_tokens or self.max_tokens)

    @property
    def needs_grammar(self) -> bool:
        constrained = self.response_format is not None and self.response_format.type != "text"
        return super().needs_grammar or constrained or bool(self.tools)


def plan_turn(
    body: SamplingBody,
    context: RequestContext,
    conversation: Conversation,
    *,
    max_tokens: int | None = None,
    max_tokens_param: str = "max_tokens",
    default_max_tokens: int | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
) -> PlannedTurn:
    model, param = context.model, conversation.messages_param
    if conversation.forces_call:
        body.refuse_min_tokens("tool_choice")
    if conversation.reads_clock(model):
        date = date_of(body.system_fingerprint) or model.prompter.template.now()
        conversation = replace(conversation, date=date)
    turn = conversation.next_turn(model)
    generation = plan_generation(
        body,
        context,
        [encode_text(turn.text, body, context, param, add_special_tokens=False)],
        prompt_param=param,
        max_tokens=max_tokens,
        max_tokens_param=max_tokens_param,
        default_max_tokens=default_max_tokens,
        logprobs=None if logprobs is None else alternatives(logprobs, context, "top_logprobs"),
        prompt_logprobs=prompt_logprobs,
        grammar=turn.grammar,
    )
    return PlannedTurn(
        Choices(generation, model, body, starts_text=not turn.continues, markers=model.markers),
        turn.new_parser,
        CallIds(turn.text, conversation.past_call_ids, generation.sampling),
        conversation.date,
    )


def prepare_chat(body: ChatBody, context: RequestContext) -> "ChatReply":
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    conversation = Conversation(
        messages=body.messages,
        tools=body.tools,
        variables=body.chat_template_kwargs,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        answer=body.answer(body.response_format.answer() if body.response_format else None),
        effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    turn = plan_turn(
        body,
        context,
        conversation,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        max_tokens_param="max_completion_tokens" if body.max_completion_tokens else "max_tokens",
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_alternatives(context),
    )
    return ChatReply(body, context.model, turn)


class ChatReply(ChoicesReply):
    KIND = "chat.completion"
    CHUNK_KIND = "chat.completion.chunk"
    LOGPROB_BYTES = 550

    def __init__(self, body: ChatBody, model: ServedModel, turn: PlannedTurn):
        super().__init__(body, model, turn.choices, turn.date)
        self._call_ids = turn.call_ids
        self._logprobs = body.logprobs
        self._parsers = [turn.new_parser() for _ in range(body.n)]
        self._calls = [0] * body.n

    def _about_prompt(self) -> dict[str, Any]:
        generation = self.choices.generation
        about: dict[str, Any] = {"prompt_token_ids": generation.prompts[0]} if self._token_ids else {}
        if generation.score_prompts:
            scores, count = generation.sequences[0].scores, generation.sampling.prompt_logprobs
            about["prompt_logprobs"] = self._describe.of_prompt(scores, count)
        return about

    def weight(self, deltas: list[TokenDelta]) -> int:
        weight = super().weight(deltas)
        if not self._begun:
            generation = self.choices.generation
            weight += len(generation.sequences[0].scores) * (1 + generation.sampling.prompt_logprobs)
        return weight

    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]:
        said = self._parse(deltas[-1], "".join([delta.text for delta in deltas]))
        for call in said.get("tool_calls", ()):
            del call["index"]
        message = {
            "role": "assistant",
            "content": None if "tool_calls" in said else "",
            "refusal": None,
        } | said
        return self._choice(deltas, "message", message)

    def _first_chunks(self, delta: TokenDelta) -> bytes:
        # The role comes alone: the openai package's helper counts the rest of a choice's first chunk twice.
        about = {} if self._begun else self._about_prompt()
        role = {
            "index": delta.choice.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        members = b"," + msgspec.json.encode(about)[1:-1] if about else b""
        opening = self._chunk(role, None, delta.num_generated - 1, members)
        return opening + self._chunk(self._chunk_choice(delta), delta.token, delta.num_generated)

    def _chunk_choice(self, delta: TokenDelta) -> dict[str, Any]:
        return self._choice([delta], "delta", self._parse(delta, delta.text))

    def _parse(self, last: TokenDelta, text: str) -> dict[str, Any]:
        index = last.choice.index
        said: dict[str, Any] = {}
        for piece in self._parsers[index].push(text, last=bool(last.finish), cut=last.finish == "length"):
            match piece:
                case str():
                    said["content"] = said.get("content", "") + piece
                case Reasoning(more):  # clients are split between the two names
                    said["reasoning"] = said["reasoning_content"] = said.get("reasoning", "") + more
                case Call(name):
                    number = self._calls[index]
                    call = {"index": number, "id": self._call_ids.of(index, number), "type": "function"}
                    said.setdefault("tool_calls", []).append(
                        call | {"function": {"name": name, "arguments": ""}}
                    )
                    self._calls[index] += 1
                case Arguments(more):
                    earlier = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                    said.setdefault("tool_calls", [earlier])[-1]["function"]["arguments"] += more
        return said

    def _choice(self, deltas: list[TokenDelta], key: str, said: dict[str, Any]) -> dict[str, Any]:
        last = deltas[-1]
        logprobs = None
        if self._logprobs:
            logprobs = {
                "content": [self._describe.entry(delta.token) for delta in deltas if delta.token],
                "refusal": None,
            }
        finish = "tool_calls" if last.finish == "stop" and self._calls[last.choice.index] else last.finish
        return {"index": last.choice.index, key: said, "logprobs": logprobs, "finish_reason": finish}
