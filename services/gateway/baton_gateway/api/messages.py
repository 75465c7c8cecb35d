"""Chat messages as clients send them, and their conversion to the dicts that chat templates take."""

from typing import Annotated, Any, Literal

import msgspec

from baton_gateway.api.content import Content, ContentPart, Media, index_of_question, text_of
from baton_gateway.api.tools import CUSTOM_KEY, parse_arguments
from baton_gateway.errors import invalid, required
from baton_gateway.limits import MAX_MESSAGES
from baton_gateway.text.image_marks import join_parts


class CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = None


class CalledCustomTool(msgspec.Struct):
    name: str
    input: str = ""


class PastCall(msgspec.Struct):
    function: CalledFunction | None = None
    id: str | None = None
    custom: CalledCustomTool | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        custom = self.custom and CalledFunction(self.custom.name, {CUSTOM_KEY: self.custom.input})
        called = required(custom or self.function, f"{param}.function")
        function = {"name": called.name, "arguments": parse_arguments(called.arguments)}
        return {"id": self.id, "type": "function", "function": function}


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: list[Any] | None = None  # Ollama's: base64, which goes before the text
    prefix: bool | None = None  # Mistral's and DeepSeek's


Messages = Annotated[list[Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]


def for_template(messages: list[Message], param: str, media: Media) -> list[dict[str, Any]]:
    question = index_of_question([message.role for message in messages])
    return [
        _for_template(message, f"{param}[{index}]", media.refusing(index == question))
        for index, message in enumerate(messages)
    ]


def _for_template(message: Message, param: str, media: Media) -> dict[str, Any]:
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    if role in ("system", "user"):
        required(message.content, f"{param}.content")
    if message.audio is not None:
        raise media.error("audio", f"{param}.audio")
    if message.images and not media.images:
        raise media.error("image", f"{param}.images")
    if message.prefix:
        problem = f"Baton does not support {param}.prefix. Use continue_final_message."
        raise invalid(f"{param}.prefix", problem, "unsupported_parameter")
    calls = list(message.tool_calls or ())
    if message.function_call:
        calls.append(PastCall(message.function_call))
    if calls and role != "assistant":
        raise invalid(f"{param}.tool_calls", f"{param} has calls, which only an assistant message can have.")
    # Templates test whether a key is present, so empty ones are left out.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [call.for_template(f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)],
        "tool_call_id": message.tool_call_id,
    }
    images = text_of(
        [ContentPart("image", image=each) for each in message.images or ()], f"{param}.images", media
    )
    texts = (images, text_of(message.content, f"{param}.content", media), message.refusal)
    content = join_parts(filter(None, texts))
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}
