"""What the methods of `LLM` return."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.logprobs import PromptLogprobs, SampleLogprobs


@dataclass
class CompletionOutput:
    """One of a prompt's `n` choices."""

    index: int
    text: str
    token_ids: list[int]  # up to and including the token that ended it
    cumulative_logprob: float | None  # None unless `logprobs` was set
    logprobs: SampleLogprobs | None
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None  # the entry of `stop` or `stop_token_ids` that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result for one prompt or conversation."""

    request_id: str
    prompt: str | None  # of a chat, as the template wrote it
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    # With these two in its `SamplingParams`, the same call gives the same result.
    seed: int
    system_fingerprint: str
    finished: bool = True
    metrics: None = None  # as in vLLM, unless its statistics are switched on


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ScoringOutput:
    score: float


_Output = TypeVar("_Output")


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """The result for one text, or for one pair of texts."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]  # as the model read them: with its prompt, and after truncation
    system_fingerprint: str
    num_cached_tokens: int = 0  # an encoder has no cache
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """A result of `LLM.embed`."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """A result of `LLM.score`."""
