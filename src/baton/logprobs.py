"""A token's log-probability in the outputs of `LLM`, as vLLM gives it."""

from dataclasses import dataclass

__all__ = ["Logprob"]


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the most likely token
    decoded_token: str | None = None
