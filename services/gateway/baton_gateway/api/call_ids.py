"""The ids of tool calls. They follow from the request, because templates print them in later prompts."""

from baton_wire.messages import Sampling
from baton_wire.metadata import digest


class CallIds:
    def __init__(self, prompt: str, past_ids: list[str | None], sampling: Sampling):
        """`past_ids` keep a conversation's ids apart even where two of its turns have the same prompt."""
        is_greedy = sampling.temperature == 0 or sampling.top_k == 1
        self._key = digest([prompt, past_ids, None if is_greedy else sampling.seed])

    def of(self, choice: int, call: int, prefix: str = "call_") -> str:
        return prefix + digest([self._key, choice, call])[:24]
