"""The forms that a prompt of `LLM.generate` can take."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # prompts share the prefix cache only if their salts are equal


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the result
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
