"""What is sent: token-id prompts that share no prefix, each generating a fixed number of tokens."""

import random
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int  # requests at once
    prompt: int
    output: int
    requests: int
    sampled: bool = False

    @property
    def mean_context(self) -> float:
        return self.prompt + self.output / 2

    def shrunk(self) -> "Workload":
        """As many streams and next to no work: a warm-up, or a check of the harness."""
        return replace(self, prompt=min(self.prompt, 96), output=min(self.output, 6), requests=self.streams)

    def bodies(self, model: str, vocabulary: int, seed: str) -> list[dict[str, Any]]:
        """One seed gives every server the same prompts; another gives prompts that no cache holds."""
        generator = random.Random(f"{self.name} {seed}")
        ordinary = range(vocabulary // 50, vocabulary * 9 // 10)  # special tokens sit at either end
        sampling = {"temperature": 1.0, "top_p": 0.9} if self.sampled else {"temperature": 0}
        return [
            {
                "model": model,
                "prompt": generator.choices(ordinary, k=self.prompt),
                "max_tokens": self.output,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                "return_token_ids": True,  # or a token without text might get no chunk, and look like a gap
                **sampling,
            }
            for _ in range(self.requests)
        ]


WORKLOADS = MappingProxyType({
    each.name: each
    for each in (
        Workload("single", streams=1, prompt=256, output=128, requests=4),
        Workload("batch", streams=16, prompt=256, output=128, requests=32),
        Workload("long", streams=4, prompt=3900, output=500, requests=4),
        Workload("batch-sampled", streams=16, prompt=256, output=128, requests=32, sampled=True),
        Workload("crowd", streams=160, prompt=256, output=128, requests=160),
        Workload("prefill-512", streams=1, prompt=512, output=1, requests=5),
        Workload("prefill-3900", streams=1, prompt=3900, output=1, requests=2),
        Workload("wave", streams=16, prompt=256, output=128, requests=16),
    )
})  # fmt: skip
