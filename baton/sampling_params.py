"""How `LLM` samples. The names and defaults are vLLM's, and the ranges are those of Baton's HTTP API."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

from baton.llm.validation import sampling_body


@dataclass(slots=True)
class StructuredOutputsParams:
    """A constraint on the output. Set one of the first five fields."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    # Baton refuses these unless they are left as they are.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True)
class SamplingParams:
    n: int = 1
    _: KW_ONLY
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: int | None = 16  # the end of the context is a limit too, and with None the only one
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None

    logprobs: int | None = None  # how many alternatives to report beside each sampled token
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # has no effect: the text is always the tokens' own
    include_stop_str_in_output: bool = False
    system_fingerprint: str | None = None  # refuse to run under any other

    # Baton refuses these unless they ask for nothing.
    best_of: int | None = None
    logits_processors: list[Any] | None = None
    logprob_token_ids: list[int] | None = None
    repetition_detection: Any = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        sampling_body(self)  # `LLM` checks again, since fields may be changed later

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)
