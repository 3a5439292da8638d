"""What a client asks for, in terms that belong to no API. A dialect or `LLM` makes such a request,
and the planner turns it into a `Task`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from baton.shared.protocol import limits
from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.messages import Conversation

PromptInput = str | list[int] | Conversation
_TokenKey = Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")]  # The keys of a JSON object are text.
_Biases = Annotated[dict[_TokenKey, limits.LogitBias], Meta(max_length=limits.MAX_LOGIT_BIASES)]


class SamplingFields(Struct, frozen=True, kw_only=True):
    """The sampling settings under vLLM's names. `None` leaves a setting to the model's defaults."""

    max_tokens: limits.Count | None = None
    min_tokens: limits.NonNegative = 0
    n: limits.Samples = 1
    seed: int | None = None
    temperature: limits.Temperature | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: limits.TopP | None = None
    min_p: limits.MinP | None = None
    presence_penalty: limits.Penalty = 0.0
    frequency_penalty: limits.Penalty = 0.0
    repetition_penalty: limits.RepetitionPenalty | None = None
    logit_bias: _Biases = {}
    allowed_token_ids: limits.AllowedTokens | None = None
    bad_words: limits.BadWords = ()
    stop: limits.StopText | limits.StopTexts = ()
    stop_token_ids: limits.StopTokens = ()
    include_stop_str_in_output: bool = False
    thinking_token_budget: Annotated[int, Meta(ge=-1)] = -1  # -1 is no limit
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_routed_experts: bool | None = None  # SGLang's. `None` leaves it to the server's flag.
    routed_experts_prompt_start: limits.NonNegative = 0


class Truncation(NamedTuple):
    length: int  # -1 is what the context leaves beside the answer
    side: Literal["left", "right"] = "left"  # from which tokens are dropped


@dataclass(frozen=True, kw_only=True)
class PromptInputs:
    """A request's prompts, before they are tokenized."""

    prompts: Sequence[PromptInput]
    field: str  # the request's field that held them, for error messages
    add_special_tokens: bool
    truncation: Truncation | None = None


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    inputs: PromptInputs
    sampling: SamplingFields
    model: str | None = None
    logprobs: int | None = None  # how many alternatives, or None for no logprobs at all
    prompt_logprobs: int | None = None  # the same for the prompts' own tokens
    prompt_logprobs_field: str = "prompt_logprobs"  # for error messages
    constraint: Constraint | None = None
    tool_use: ToolUse | None = None
    parses_reasoning: bool = False  # if the server has a reasoning parser
    keeps_prompt_text: bool = False  # whether the task carries each prompt as text too
    cache_salt: str = ""
    priority: int = 0
    stream: bool = False
    reply_options: dict[str, Any] = field(default_factory=dict)  # see `Task.reply_options`
    clamps_max_tokens: bool = False  # to the room in the context, instead of refusing the request
