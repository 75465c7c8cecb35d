"""The places where chat templates look for the reasoning of a past assistant message.

A model reasons on from what it thought earlier in a tool loop. Most templates read `reasoning_content`.
"""

from collections.abc import Callable

from baton_gateway.text.repairs import Message

Placement = Callable[[Message], Message]


def as_given(message: Message) -> Message:
    return message


def _as_thinking_field(message: Message) -> Message:
    """LFM2.5 reads `thinking`."""
    return message | {"thinking": message["reasoning_content"]}


def _as_only_text_before_calls(message: Message) -> Message:
    """gpt-oss reads `thinking`, and prints content beside calls in the same place, so it refuses both."""
    if "tool_calls" not in message or not message["content"]:
        return _as_thinking_field(message)
    return message | {"thinking": f"{message['reasoning_content']}\n\n{message['content']}", "content": ""}


def _as_content_part(message: Message) -> Message:
    """Ministral and Magistral read a part of the content."""
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


PLACEMENTS: tuple[Placement, ...] = (
    as_given,
    _as_thinking_field,
    _as_only_text_before_calls,
    _as_content_part,
)
