"""The `/v1/chat/completions` route."""

from typing import Any, ClassVar

import msgspec

from baton_gateway.api.choices import TokenDelta
from baton_gateway.api.content import Media
from baton_gateway.api.conversation import Conversation, Effort, Verbosity
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.messages import Messages, for_template
from baton_gateway.api.openai.chat_tools import ChatToolChoice, ChatTools, as_tool_choice, as_tools
from baton_gateway.api.reply import ChoicesReply
from baton_gateway.api.sampling import ChoicesBody, MaxTokens, RequestContext, TopLogprobs, output_limit_of
from baton_gateway.api.tools import ToolMode, custom_input
from baton_gateway.api.turn import PlannedTurn, plan_turn
from baton_gateway.errors import invalid
from baton_gateway.images.collector import ImageCollector
from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning


class ChatBody(ChoicesBody, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        **ChoicesBody.REFUSED,
        "add_special_tokens": (False,),
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: Messages
    max_completion_tokens: MaxTokens | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: ChatTools = msgspec.field(default_factory=list)
    tool_choice: ToolMode | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def find_images(self, images: ImageCollector) -> None:
        for_template(self.messages, "messages", Media(images))

    @property
    def output_limit(self) -> int | None:
        param = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return output_limit_of(getattr(self, param), param)

    @property
    def needs_grammar(self) -> bool:
        return super().needs_grammar or bool(self.tools)


def prepare_chat(body: ChatBody, context: RequestContext) -> "ChatReply":
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    conversation = Conversation(
        messages=body.messages,
        pictures=context.pictures,
        tools=as_tools(body.tools),
        variables=body.chat_template_kwargs,
        tool_choice=as_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        constraint=body.format_constraint(),
        effort=body.reasoning_effort,
        verbosity=body.verbosity,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    logprobs = body.top_logprobs if body.logprobs else None
    turn = plan_turn(body, context, conversation, logprobs, body.num_prompt_logprobs(context))
    return ChatReply(turn, {tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom})


class ChatReply(ChoicesReply):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    LOGPROB_BYTES = 550

    __slots__ = ("_call_id", "_custom_tools", "_has_logprobs", "_held_calls", "_num_calls", "_parsers")

    def __init__(self, turn: PlannedTurn, custom_tools: set[str]):
        super().__init__(turn.body, turn.model, turn.choices, turn.date)
        self._call_id = turn.call_id
        self._has_logprobs = self.generation.sampling.logprobs is not None
        self._parsers = [turn.new_parser() for _ in range(self.generation.n)]
        self._num_calls = [0] * self.generation.n
        self._custom_tools = custom_tools
        # By choice. The model writes a custom tool's input inside JSON, so its call is sent once whole.
        self._held_calls: dict[int, dict[str, Any]] = {}

    def _prompt_fields(self) -> dict[str, Any]:
        group, num_top = self.generation.groups[0], self.generation.sampling.prompt_logprobs
        fields: dict[str, Any] = {"prompt_token_ids": group.prompt} if self._returns_token_ids else {}
        if self.generation.score_prompts:
            fields["prompt_logprobs"] = self._formatter.prompt_logprobs(group.scores, num_top)
        return fields

    def _whole_choice(self, deltas: list[TokenDelta]) -> dict[str, Any]:
        last, text = deltas[-1], "".join([delta.text for delta in deltas])
        pieces = self._parsers[last.choice.index].push(text, last.finish, last.choice.cut_by)
        fields = self._message_fields(pieces, last)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        defaults = {"role": "assistant", "content": None if "tool_calls" in fields else "", "refusal": None}
        return self._choice(deltas, "message", defaults | fields)

    def _first_chunks(self, delta: TokenDelta) -> bytes:
        """Send the role alone, because the openai package counts anything else in a first chunk twice."""
        fields = self._prompt_fields() if len(self._started_choices) == 1 else {}
        role = {"role": "assistant", "content": ""}
        choice = {"index": delta.choice.index, "delta": role, "logprobs": None, "finish_reason": None}
        extra = b"," + msgspec.json.encode(fields)[1:-1] if fields else b""
        no_token = TokenDelta(delta.choice, None, "", 0, None, delta.num_generated - 1)
        return self._chunk(choice, no_token, extra) + self._next_chunk(delta)

    def _text_choice(self, index: int, text: str) -> dict[str, Any]:
        return {"index": index, "delta": {"content": text}, "logprobs": None, "finish_reason": None}

    def _next_chunk(self, delta: TokenDelta) -> bytes:
        pieces = self._parsers[delta.choice.index].push(delta.text, delta.finish, delta.choice.cut_by)
        if len(pieces) == 1 and isinstance(pieces[0], str) and self._is_text_only and not delta.finish:
            return self._text_chunk(delta, pieces[0])
        return self._chunk(self._choice([delta], "delta", self._message_fields(pieces, delta)), delta)

    def _message_fields(self, pieces: list[Piece], last: TokenDelta) -> dict[str, Any]:
        index = last.choice.index
        fields: dict[str, Any] = {}
        for piece in pieces:
            match piece:
                case str():
                    fields["content"] = fields.get("content", "") + piece
                case Reasoning(part):  # some clients read one name, and some the other
                    fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + part
                case Call(name):
                    self._release_call(index, fields)
                    call_index = self._num_calls[index]
                    call = {"index": call_index, "id": self._call_id(index, call_index)}
                    if name in self._custom_tools:
                        self._held_calls[index] = call | {
                            "type": "custom",
                            "custom": {"name": name, "input": ""},
                        }
                    else:
                        call |= {"type": "function", "function": {"name": name, "arguments": ""}}
                        fields.setdefault("tool_calls", []).append(call)
                    self._num_calls[index] += 1
                case Arguments(part) if index in self._held_calls:
                    self._held_calls[index]["custom"]["input"] += part
                case Arguments(part):
                    earlier = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                    fields.setdefault("tool_calls", [earlier])[-1]["function"]["arguments"] += part
        if last.finish:
            self._release_call(index, fields)
        return fields

    def _release_call(self, index: int, fields: dict[str, Any]) -> None:
        if call := self._held_calls.pop(index, None):
            call["custom"]["input"] = custom_input(call["custom"]["input"])
            fields.setdefault("tool_calls", []).append(call)

    def _choice(self, deltas: list[TokenDelta], key: str, fields: dict[str, Any]) -> dict[str, Any]:
        last = deltas[-1]
        logprobs = None
        if self._has_logprobs:
            entries = [self._formatter.chat_entry(delta.token) for delta in deltas if delta.token]
            logprobs = {"content": entries, "refusal": None}
        finish = "tool_calls" if last.finish == "stop" and self._num_calls[last.choice.index] else last.finish
        return {"index": last.choice.index, key: fields, "logprobs": logprobs, "finish_reason": finish}
