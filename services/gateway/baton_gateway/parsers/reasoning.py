"""`ReasoningFormat` describes how a model marks its reasoning: between two markers, at a reply's start."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from baton_gateway.parsers.reader import ReplyReader

Thinking = Literal["possible", "open", "closed"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: tuple[str, ...]  # for --reasoning-parser, as vLLM spells them
    signature: str  # text that identifies this format in a chat template
    opening: str
    closing: str
    after: str = ""  # text that always follows `closing`
    before_answer: str = ""  # text that precedes the content, with or without reasoning
    read_answer: Callable[[ReplyReader], Awaitable[None]] | None = None  # used when no tool can be called
    other_markers: str = ""

    @property
    def markers(self) -> str:
        """Text that contains every special token that the parser needs to see."""
        return " ".join((self.opening, self.closing, self.after, self.before_answer, self.other_markers))

    def state_after(self, prompt: str, prefix: str = "") -> Thinking:
        """Tell whether a prompt ends before, inside or after the reasoning. `prefix` is a prefilled reply."""
        if prefix.strip():
            return "open" if self.opening in prefix and self.closing not in prefix else "closed"
        tail = prompt.rstrip()
        if tail.endswith(self.opening):
            return "open"
        return "closed" if tail.endswith(self.closing) else "possible"

    async def read(self, reader: ReplyReader, thinking: Thinking) -> None:
        """Read the reasoning, if there is any, and stop where the answer begins."""
        if thinking == "possible":
            gap = await reader.skip_space()
            if not await reader.consume(self.opening):
                reader.unread(gap)
                return
        if thinking != "closed":
            # A marker that is a phrase is followed by a space, and a tag by line breaks.
            padding = r"\s" if " " in self.closing else "\n"
            reader.thinking = True
            await reader.read_while(padding)
            await reader.read_text_until((self.closing,), reader.emit_reasoning)
            reader.thinking = False
            await reader.read_while(padding)


THINK_TAGS = ReasoningFormat(
    names=(
        "qwen3",
        "deepseek_r1",
        "deepseek_v3",
        "nemotron_v3",
        "nano_v3",
        "glm45",
        "minimax_m2",
        "minimax_m2_append_think",
    ),
    signature="think>",
    opening="<think>",
    closing="</think>",
)
