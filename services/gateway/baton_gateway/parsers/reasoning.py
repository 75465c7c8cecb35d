"""What describes a format of reasoning: a stretch between two markers, at the start of a reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from baton_gateway.parsers.reader import ReplyReader

Thinking = Literal["possible", "open", "closed"]


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    names: tuple[str, ...]  # for --reasoning-parser, as vLLM spells them
    sign: str  # found in the chat templates that teach this format
    opening: str
    closing: str
    after: str = ""  # always follows `closing`, if anything does
    before_answer: str = ""  # announces content, with or without reasoning before it
    read_answer: Callable[[ReplyReader], Awaitable[None]] | None = None  # when no tool can be called
    other_markers: str = ""

    @property
    def markers(self) -> str:
        """The special tokens in this text must reach the parser."""
        return " ".join((self.opening, self.closing, self.after, self.before_answer, self.other_markers))

    def state_after(self, prompt: str, begun: str = "") -> Thinking:
        """A prompt may end before the reasoning, inside it, or after it. `begun` is a reply's given start."""
        if begun.strip():
            return "open" if self.opening in begun and self.closing not in begun else "closed"
        tail = prompt.rstrip()
        if tail.endswith(self.opening):
            return "open"
        return "closed" if tail.endswith(self.closing) else "possible"

    async def read(self, reader: ReplyReader, thinking: Thinking) -> None:
        """Read the reasoning, if there is any, and stop where the answer begins."""
        if thinking == "possible":
            gap = await reader.space()
            if not await reader.take(self.opening):
                reader.put_back(gap)
                return
        if thinking != "closed":
            # A marker that is a phrase is followed by a space, and a tag by line breaks.
            padding = r"\s" if " " in self.closing else "\n"
            reader.thinking = True
            await reader.run(padding)
            await reader.prose((self.closing,), reader.reasoning)
            reader.thinking = False
            await reader.run(padding)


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
    sign="think>",
    opening="<think>",
    closing="</think>",
)
