"""The forms that a prompt of `LLM.generate` can take."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # prompts share the prefix cache only if their salts are equal
    # {"image": one or a list}. The prompt has the model's placeholder once for each, such as <image>.
    multi_modal_data: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the result
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]


PromptType = str | list[int] | TextPrompt | TokensPrompt
