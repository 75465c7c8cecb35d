"""Chat messages as clients send them, and their conversion to the dicts that chat templates take."""

from typing import Annotated, Any, Literal

import msgspec

from baton_gateway.api.body import parse_object
from baton_gateway.errors import ApiError, invalid, quoted, required
from baton_gateway.limits import MAX_MESSAGES


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[Part | str] | None


class CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = None


class PastCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": parse_arguments(self.function.arguments)}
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
    images: Any = None  # Ollama's
    prefix: bool | None = None  # Mistral's and DeepSeek's


Messages = Annotated[list[Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]


def not_text_error(param: str, kind: str) -> ApiError:
    return invalid(param, f"Baton takes text only, and {param} is of type {quoted(kind)}. Leave it out.")


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = part if isinstance(part, str) else part.refusal if part.type == "refusal" else part.text
        if isinstance(part, Part) and (text is None or not part.type.endswith(("text", "refusal"))):
            raise not_text_error(f"{param}[{index}]", part.type)
        texts.append(text or "")
    return "\n".join(texts)


def parse_arguments(arguments: Any) -> dict[str, Any]:
    """Return a past call's arguments as the object that templates need, or wrap invalid JSON in one."""
    if isinstance(arguments, dict):
        return arguments
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    try:
        return {} if text.strip() in ("", "null") else parse_object(text, None)
    except ApiError:
        return {"invalid_json": text}


def for_template(message: Message, param: str) -> dict[str, Any]:
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    if role in ("system", "user"):
        required(message.content, f"{param}.content")
    if message.audio is not None:
        raise not_text_error(f"{param}.audio", "audio")
    if message.images:
        raise not_text_error(f"{param}.images", "image")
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
        "tool_calls": [call.for_template() for call in calls],
        "tool_call_id": message.tool_call_id,
    }
    texts = (text_of(message.content, f"{param}.content"), message.refusal)
    content = "\n".join(filter(None, texts))
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}
