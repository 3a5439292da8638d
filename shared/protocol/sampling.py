"""How to generate: everything in a request that decides its tokens and their text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()  # the model's own; empty under ignore_eos
    stop_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    kept_tokens: frozenset[int] = frozenset()  # which are not skipped, special or not
    logprobs: int | None = None  # how many alternatives, or None for no logprobs at all
    prompt_logprobs: int | None = None  # the same for the prompt's tokens

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class Sampled:
    token: int
    logprobs: list[tuple[int, float]] | None = None  # the token's own, then the most likely


class PromptLogprob(Struct, frozen=True, array_like=True):
    """A prompt token. Its logprobs are its own, then those of the most likely."""

    logprobs: Annotated[
        list[tuple[Annotated[int, Meta(ge=0, lt=2**31)], float]], Meta(min_length=1)
    ]
    rank: int  # 1 for the most likely


@dataclass(frozen=True, slots=True)
class Output:
    """One committed token of one of a request's samples."""

    index: int
    sampled: Sampled
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None
