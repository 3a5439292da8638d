"""How tokens are chosen from logits, and what the choice yields."""

from array import array
from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct

from baton.shared.protocol import limits


class Sampling(Struct, frozen=True, dict=True):
    """Everything besides the prompt and the grammar that decides an answer's tokens."""

    max_tokens: limits.NonNegative  # With 0, only the prompt's KV cache is computed.
    seed: limits.NonNegative = 0
    temperature: limits.Temperature = 0.0
    top_k: limits.NonNegative = 0  # 0 is no limit
    top_p: limits.TopP = 1.0
    min_p: limits.MinP = 0.0
    presence_penalty: limits.Penalty = 0.0
    frequency_penalty: limits.Penalty = 0.0
    repetition_penalty: limits.RepetitionPenalty = 1.0
    logit_bias: dict[limits.TokenId, limits.LogitBias] = {}
    min_tokens: limits.NonNegative = 0
    end_tokens: frozenset[limits.TokenId] = frozenset()  # the model's own; empty under ignore_eos
    stop_tokens: frozenset[limits.TokenId] = frozenset()  # the request's
    logprobs: limits.TopCount | None = None  # how many alternatives, or None for no logprobs
    prompt_logprobs: limits.TopCount | None = None  # the same for the prompt's own tokens
    allowed_tokens: limits.AllowedTokens | None = None
    bad_sequences: limits.BadSequences = ()  # No answer may hold one.
    experts_from: limits.NonNegative | None = None  # the first position whose experts are wanted

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def is_ending(self, token: int) -> bool:
        return token in self.stop_tokens or token in self.end_tokens

    def wants_experts_of(self, prompt_length: int) -> bool:
        """Whether the reply needs the routed experts of a prompt's tokens before the last. The
        decode worker must then compute the prompt itself, because a KV cache holds no experts."""
        return self.experts_from is not None and self.experts_from < prompt_length - 1

    # Every sample needs these in every step, so they are made once.

    @cached_property
    def bias_arrays(self) -> tuple["array[int]", "array[float]"]:
        """The tokens of `logit_bias`, and their biases."""
        return array("q", self.logit_bias), array("f", self.logit_bias.values())

    @cached_property
    def endings(self) -> "array[int]":
        """The tokens that end an answer."""
        return array("q", self.end_tokens | self.stop_tokens)

    @cached_property
    def allowed_array(self) -> "array[int]":
        return array("q", self.allowed_tokens or ())

    @cached_property
    def bad_ends(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last tokens of the bad sequences, as {length of prefix: {prefix: last tokens}}."""
        ends: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *start, last in self.bad_sequences:
            ends.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        return ends


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """What the model predicted at one position of a prompt or an answer."""

    # (token, logprob): first the token that is at this position, then the most likely ones
    entries: Annotated[list[tuple[Annotated[int, Meta(ge=0, lt=2**31)], float]], Meta(min_length=1)]
    rank: int  # of the token at this position; 1 for the most likely


class Sampled(Struct, frozen=True):
    token: int
    logprobs: TokenLogprobs | None = None
