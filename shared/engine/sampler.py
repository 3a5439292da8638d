"""Samples tokens from logits. Randomness is a function of (seed, sample index, position) alone."""

import hashlib
import struct
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import ArrayLike
from torch import Tensor

from baton.shared.engine.logprobs import logprobs_at
from baton.shared.engine.plan import ScheduledSequence
from baton.shared.ops.interface import Backend, Draw
from baton.shared.protocol.sampling import Sampled, Sampling

GREEDY_BELOW = 1e-5


class SamplingSlot(Struct, frozen=True):
    """A token to sample: the one that follows a sequence's tokens and `ahead` of its drafts."""

    scheduled: ScheduledSequence
    ahead: int = 0

    @property
    def params(self) -> Sampling:
        return self.scheduled.params

    @property
    def position(self) -> int:
        return len(self.scheduled.tokens) + self.ahead


def uniform(seed: int, index: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<3Q", seed, index, position), digest_size=8)
    return (int.from_bytes(digest.digest(), "little") >> 11) / 2**53


def sample(backend: Backend, logits: Tensor, slots: Sequence[SamplingSlot]) -> list[Sampled]:
    """Samples one token from each row, and overwrites `logits`. Logprobs are the model's own,
    from before any penalty, mask or temperature."""
    if not slots:
        return []
    raw: dict[int, Tensor] = {}
    for row, slot in enumerate(slots):
        params = slot.params
        adjusted = _needs_adjusting(slot)
        if params.logprobs is not None:
            raw[row] = logits[row].clone() if adjusted else logits[row]
        if adjusted:
            _adjust(logits[row], slot)
    tokens = backend.sample(
        logits, [draw(slot.params, slot.scheduled.index, slot.position) for slot in slots]
    )
    return [
        Sampled(token)
        if slot.params.logprobs is None
        else Sampled(token, logprobs_at(backend, raw[row], token, slot.params.logprobs))
        for row, (token, slot) in enumerate(zip(tokens, slots, strict=True))
    ]


def draw(params: Sampling, index: int, position: int) -> Draw:
    """The settings and the random number for one position of one sample."""
    if params.temperature < GREEDY_BELOW:
        return Draw(0, 0, 1, 0, 0)
    share = uniform(params.seed, index, position)
    return Draw(params.temperature, params.top_k, params.top_p, params.min_p, share)


def _too_short(slot: SamplingSlot) -> bool:
    return slot.position - slot.scheduled.prompt_length < slot.params.min_tokens


def _needs_adjusting(slot: SamplingSlot) -> bool:
    params = slot.params
    restricted = params.allowed_tokens or params.bad_sequences or slot.scheduled.masks
    return bool(restricted or params.penalized or params.logit_bias or _too_short(slot))


def _adjust(logits: Tensor, slot: SamplingSlot) -> None:
    """Applies the bias, the penalties and all that rules tokens out, in place."""
    params = slot.params
    if params.logit_bias:
        tokens, biases = (_tensor(each, logits) for each in params.bias_arrays)
        logits.index_add_(0, tokens, biases)
    if params.penalized:
        _penalize(logits, slot)
    if slot.scheduled.masks:
        mask = np.frombuffer(slot.scheduled.masks[slot.ahead], np.uint8)
        banned = np.unpackbits(mask, count=len(logits), bitorder="little") == 0  # It may be short.
        logits.masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)
    elif params.allowed_tokens:
        allowed = _tensor(params.allowed_array, logits)
        kept = logits[allowed]
        logits.fill_(-torch.inf)[allowed] = kept
    if params.bad_sequences and (bad := _bad_tokens(slot)):
        _avoid(logits, _tensor(bad, logits))
    if _too_short(slot) and params.endings:
        _avoid(logits, _tensor(params.endings, logits))


def _avoid(logits: Tensor, tokens: Tensor) -> None:
    """Rules the tokens out, unless nothing else is allowed."""
    held_back, logits[tokens] = logits[tokens], -torch.inf
    if logits.max() == -torch.inf:
        logits[tokens] = held_back


def _bad_tokens(slot: SamplingSlot) -> list[int]:
    """The tokens that would complete a bad sequence within the answer."""
    ends, scheduled = slot.params.bad_ends, slot.scheduled
    recent = *scheduled.tokens.answer[-max(ends) - 1 :], *scheduled.drafts[: slot.ahead]
    return [
        token
        for length, by_start in ends.items()
        for token in by_start.get(recent[-length:] if length else (), ())
    ]


def _penalize(logits: Tensor, slot: SamplingSlot) -> None:
    params, tokens = slot.params, slot.scheduled.tokens
    answer = np.array(tokens.answer + array("i", slot.scheduled.drafts[: slot.ahead]), np.int64)
    answered, counts = np.unique(answer, return_counts=True)
    if (factor := params.repetition_penalty) != 1:
        history = _tensor(np.concatenate([tokens.prompt.distinct, answered]), logits)
        seen = logits[history]
        # Given a plain number, torch on a GPU would multiply by its reciprocal, with other bits.
        logits[history] = torch.where(seen > 0, seen / torch.full_like(seen, factor), seen * factor)
    penalties = _tensor(counts, logits) * params.frequency_penalty + params.presence_penalty
    logits[_tensor(answered, logits)] -= penalties


def _tensor(values: ArrayLike, beside: Tensor) -> Tensor:
    """Returns `values` on the device of `beside`. On a CPU, an array is not copied."""
    return torch.from_numpy(np.asarray(values)).to(beside.device)
