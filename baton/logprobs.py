"""Log-probabilities as `LLM` returns them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # the likeliest token has 1
    decoded_token: str | None


# Each position has its own token first, and then the likeliest ones, by token id.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]  # None for the first token, which nothing predicts
