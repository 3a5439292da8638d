"""How `LLM` is to generate. The names and the defaults are vLLM's."""

import copy
from dataclasses import dataclass
from typing import Any

__all__ = ["SamplingParams", "StructuredOutputsParams"]


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A shape that the answer must have. Set one of the fields."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    grammar: str | None = None  # in EBNF or Lark


@dataclass(kw_only=True)
class SamplingParams:
    """Each field means what the HTTP field of its name means. The values are checked on use."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None is the rest of the context.
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True  # If it is False, the outputs have no text.
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # It has no effect: Baton never adds any.
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None  # only for `LLM.chat`
    return_routed_experts: bool | None = None  # `None` leaves it to the `LLM`.
    routed_experts_prompt_start: int = 0

    def __post_init__(self) -> None:
        """As in vLLM, the stops are always lists, and a seed of -1 is no seed."""
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.seed = None if self.seed == -1 else self.seed

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)
