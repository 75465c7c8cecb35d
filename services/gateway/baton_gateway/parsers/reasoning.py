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
    other_ends: tuple[str, ...] = ()  # what begins the answer, and so ends reasoning that was not closed
    answer_tags: tuple[str, str] | None = None  # a pair that the model may put around its answer
    stray_tags: tuple[str, ...] = ()  # tags that the model also writes where they do not belong
    read_answer: Callable[[ReplyReader], Awaitable[None]] | None = None  # used when no tool can be called

    @property
    def markers(self) -> str:
        """Text that contains every special token that the parser needs to see."""
        return " ".join(
            (self.opening, self.closing, self.after, self.before_answer, *(self.answer_tags or ()))
        )

    @property
    def padding(self) -> str:
        """The regex class of what follows a marker: a space after a phrase, and line breaks after a tag."""
        return r"\s" if " " in self.closing else "\n"

    def state_after(self, prompt: str, prefix: str = "") -> Thinking:
        """Tell whether a prompt ends before, inside or after the reasoning. `prefix` is a prefilled reply."""
        if prefix.strip():
            return "open" if self.opening in prefix and self.closing not in prefix else "closed"
        tail = prompt.rstrip()
        if tail.endswith(self.opening):
            return "open"
        return "closed" if tail.endswith(self.closing) else "possible"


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
