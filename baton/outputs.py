"""What `LLM.generate` and `LLM.chat` return."""

from dataclasses import dataclass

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
