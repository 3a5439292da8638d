"""The forms in which `LLM.generate` takes a prompt. They are vLLM's."""

from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # It is only passed on to the output.
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
