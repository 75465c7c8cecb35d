"""The workloads: prompts that share no prefix, each generating a fixed number of tokens."""

import base64
import io
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from PIL import Image, ImageDraw

_QUOTE = "Repeat the following text exactly, word for word.\n\n"
_QUESTIONS = (  # prose and code in turn, each with a long answer
    "Explain in detail why the sky is blue, and why sunsets are red.",
    "Write a Python class for a binary search tree, with insert, search and delete.",
    "Write a story about a lighthouse keeper who finds a message in a bottle.",
    "Write a JavaScript function that merges two sorted arrays, with comments and examples.",
)
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}},
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
# No answer is long enough to finish this array, so every token is constrained.
_SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": _PERSON, "minItems": 100}}}
_SCORING = {"echo": True, "logprobs": 1}
ADAPTERS = tuple(f"adapter-{number}" for number in range(8))


def _passages(count: int, tokens: int) -> list[str]:
    """Return consecutive passages of the project's licence, each of about `tokens` tokens."""
    words, length = (Path(__file__).parents[1] / "LICENSE").read_text().split()[40:], tokens * 7 // 10
    return [" ".join(words[number * length :][:length]) for number in range(count)]


def _question_about_screenshot(size: tuple[int, int], generator: random.Random) -> list[dict[str, Any]]:
    """Return a chat about a PNG of a page of text. Its colour is random, so that no tile is in a cache."""
    page = Image.new("RGB", size, tuple(generator.choices(range(192, 256), k=3)))
    for top, line in zip(range(8, size[1], 24), _passages(64, 24), strict=False):
        ImageDraw.Draw(page).text((8, top), line, "black", font_size=18)
    page.save(file := io.BytesIO(), "PNG")
    image = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is this page about?"}]
    return [{"role": "user", "content": parts}]


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int  # requests at once
    prompt: int
    output: int
    requests: int
    temperature: float = 0
    top_p: float = 1
    quoting: bool = False  # each request asks the model to repeat a passage
    chatting: bool = False  # each asks a short question
    screenshot: tuple[int, int] | None = None  # each is a chat about an image of this width and height
    adapters: int = 0  # the requests take turns with this many of `ADAPTERS`
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    @property
    def mean_context(self) -> float:
        return self.prompt + self.output / 2

    def shrunk(self) -> "Workload":
        """Return this workload with as many streams but almost no tokens, for a warm-up or a smoke test."""
        return replace(self, prompt=min(self.prompt, 96), output=min(self.output, 6), requests=self.streams)

    def capped(self, requests: int) -> "Workload":
        """Return this workload with at most `requests` requests, but with one for each stream at least."""
        return replace(self, requests=max(self.streams, min(self.requests, requests)))

    def bodies(
        self, model: str, vocabulary: int, seed: str, chat: Callable[[str], list[int]] | None = None
    ) -> list[dict[str, Any]]:
        """Build the requests. Equal seeds give equal prompts, and a new seed misses every cache."""
        run = f"{self.name} {seed}"
        generator = random.Random(run)
        ordinary = range(vocabulary // 50, vocabulary * 9 // 10)  # special tokens sit at either end
        sampling: dict[str, object] = {"temperature": self.temperature, "top_p": self.top_p}
        prompts: list[Any]
        if self.screenshot:
            prompts = [_question_about_screenshot(self.screenshot, generator) for _ in range(self.requests)]
        elif self.quoting and chat:
            prompts = [chat(_QUOTE + passage) for passage in _passages(self.requests, self.prompt)]
        elif self.chatting and chat:
            prompts = [chat(_QUESTIONS[number % len(_QUESTIONS)]) for number in range(self.requests)]
        else:
            prompts = [generator.choices(ordinary, k=self.prompt) for _ in range(self.requests)]
        return [
            {
                "model": ADAPTERS[number % self.adapters] if self.adapters else model,
                "messages" if self.screenshot else "prompt": prompt,
                "max_tokens": self.output,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                "return_token_ids": True,  # or a token without text might get no chunk, and look like a gap
                "cache_prompt": False,  # llama.cpp has no `cache_salt`, and chats share their first tokens
                **sampling,
                **self.extra_body,
                **({"cache_salt": f"{run} {number}"} if self.quoting or self.chatting else {}),
                **({"seed": generator.getrandbits(32)} if self.chatting else {}),
            }
            for number, prompt in enumerate(prompts)
        ]


WORKLOADS = MappingProxyType({
    each.name: each
    for each in (
        Workload("single", streams=1, prompt=256, output=128, requests=4),
        Workload("batch", streams=16, prompt=256, output=128, requests=32),
        Workload("agent", streams=1, prompt=4000, output=64, requests=2),
        Workload("long", streams=4, prompt=3900, output=500, requests=4),
        Workload("batch-sampled", streams=16, prompt=256, output=128, requests=32, temperature=1, top_p=0.9),
        Workload("batch-schema", streams=16, prompt=256, output=128, requests=32, extra_body=_SCHEMA),
        Workload("batch-1-adapter", streams=16, prompt=256, output=128, requests=32, adapters=1),
        Workload("batch-8-adapters", streams=16, prompt=256, output=128, requests=32, adapters=8),
        Workload("long-alone", streams=1, prompt=3900, output=500, requests=1),
        Workload("long-run-up", streams=1, prompt=3500, output=700, requests=1),
        Workload("crowd", streams=160, prompt=256, output=128, requests=160),
        Workload("prefill-512", streams=1, prompt=512, output=1, requests=5),
        Workload("score-512", streams=1, prompt=512, output=1, requests=5, extra_body=_SCORING),
        Workload("prefill-3900", streams=1, prompt=3900, output=1, requests=2),
        Workload("quote", streams=1, prompt=256, output=192, requests=4, quoting=True),
        Workload("noise", streams=1, prompt=256, output=192, requests=4, temperature=2),
        Workload("chat", streams=1, prompt=48, output=128, requests=4, chatting=True),
        Workload("chat-sampled", 1, prompt=48, output=128, requests=4, temperature=0.7, chatting=True),
        Workload("chat-16", streams=16, prompt=48, output=128, requests=16, chatting=True),
        Workload("screenshot", streams=1, prompt=870, output=1, requests=2, screenshot=(1280, 720)),
        Workload("banner", streams=1, prompt=340, output=1, requests=2, screenshot=(1000, 240)),
        Workload("wave", streams=16, prompt=256, output=128, requests=16),
    )
})  # fmt: skip
