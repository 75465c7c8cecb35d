"""A chat's messages as clients send them, and as templates take them."""

from typing import Any, Literal

import msgspec

from baton_gateway.api.body import parse_object
from baton_gateway.errors import ApiError, invalid, quoted, required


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


def not_text(param: str, kind: str) -> ApiError:
    return invalid(param, f"Baton takes text only, and {param} is of type {quoted(kind)}. Leave it out.")


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for number, part in enumerate(content):
        text = part if isinstance(part, str) else part.refusal if part.type == "refusal" else part.text
        if isinstance(part, Part) and (text is None or not part.type.endswith(("text", "refusal"))):
            raise not_text(f"{param}[{number}]", part.type)
        texts.append(text or "")
    return "\n".join(texts)


def arguments_of(given: Any) -> dict[str, Any]:
    """Templates need an object. What a model wrote in place of one is kept, under a key that says so."""
    if isinstance(given, dict):
        return given
    text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
    try:
        return {} if text.strip() in ("", "null") else parse_object(text, None)
    except ApiError:
        return {"invalid_json": text}


def for_template(message: Message, param: str) -> dict[str, Any]:
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    if role in ("system", "user"):
        required(message.content, f"{param}.content")
    if message.audio is not None:
        raise not_text(f"{param}.audio", "audio")
    if message.images:
        raise not_text(f"{param}.images", "image")
    if message.prefix:
        raise invalid(
            f"{param}.prefix",
            f"Baton does not support {param}.prefix. Use continue_final_message.",
            "unsupported_parameter",
        )
    calls = [
        *(message.tool_calls or ()),
        *([PastCall(message.function_call)] if message.function_call else ()),
    ]
    if calls and role != "assistant":
        raise invalid(f"{param}.tool_calls", f"{param} has calls, which only an assistant message can have.")
    # Templates ask whether a key is there, not whether it is empty.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": arguments_of(call.function.arguments)},
            }
            for call in calls
        ],
        "tool_call_id": message.tool_call_id,
    }
    texts = (text_of(message.content, f"{param}.content"), message.refusal)
    return {"role": role, "content": "\n".join(filter(None, texts))} | {
        key: value for key, value in optional.items() if value
    }
