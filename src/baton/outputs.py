"""What `LLM` returns. The names are vLLM's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from baton.logprobs import Logprob

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["CompletionOutput", "RequestOutput"]


@dataclass
class CompletionOutput:
    """One of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # This and `logprobs` are None unless they were asked for.
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself, then the most likely ones
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: None = None  # for scripts written for vLLM
    routed_experts: "NDArray[Any] | None" = None  # [tokens - 1, layers, chosen], if asked for

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt with its answers."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # Nothing predicts the first token.
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0
    metrics: None = None  # This and the next are for scripts written for vLLM.
    lora_request: None = None
