"""From logits to tokens. Randomness is a function of (seed, sample index, position) alone."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.shared.engine.plan import ScheduledSequence
from baton.shared.ops.interface import Backend, Draw
from baton.shared.protocol.sampling import Sampled, Sampling

GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class SamplingSlot:
    """A token to sample: the one after a span's tokens and the first `ahead` of its drafts."""

    span: ScheduledSequence
    ahead: int = 0

    @property
    def params(self) -> Sampling:
        return self.span.params

    @property
    def position(self) -> int:
        return len(self.span.tokens) + self.ahead


def uniform(seed: int, index: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<3Q", seed, index, position), digest_size=8)
    return (int.from_bytes(digest.digest(), "little") >> 11) / 2**53


def sample(backend: Backend, logits: Tensor, picks: Sequence[SamplingSlot]) -> list[Sampled]:
    """Logprobs are the model's own: before any adjustment and temperature. Overwrites `logits`."""
    if not picks:
        return []
    raw: dict[int, Tensor] = {}
    for row, pick in enumerate(picks):
        params = pick.params
        adjusted = params.penalized or params.logit_bias or pick.span.masks or _too_short(pick)
        if params.logprobs is not None:
            raw[row] = logits[row].clone() if adjusted else logits[row]
        if adjusted:
            _adjust(logits[row], pick)
    tokens = backend.sample(
        logits, [draw(pick.params, pick.span.index, pick.position) for pick in picks]
    )
    return [
        Sampled(token)
        if pick.params.logprobs is None
        else Sampled(token, backend.logprobs(raw[row], token, pick.params.logprobs))
        for row, (token, pick) in enumerate(zip(tokens, picks, strict=True))
    ]


def draw(params: Sampling, index: int, position: int) -> Draw:
    if params.temperature < GREEDY_BELOW:
        return Draw(0, 0, 1, 0, 0)
    share = uniform(params.seed, index, position)
    return Draw(params.temperature, params.top_k, params.top_p, params.min_p, share)


def _too_short(pick: SamplingSlot) -> bool:
    return pick.position - pick.span.prompt_length < pick.params.min_tokens


def _adjust(logits: Tensor, pick: SamplingSlot) -> None:
    params = pick.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.penalized:
        history = torch.tensor(
            pick.span.tokens + pick.span.drafts[: pick.ahead], device=logits.device
        )
        seen, factor = logits[history], params.repetition_penalty
        logits[history] = torch.where(seen > 0, seen / factor, seen * factor)
        tokens, counts = history[pick.span.prompt_length :].unique(return_counts=True)
        logits[tokens] -= counts * params.frequency_penalty + params.presence_penalty
    if pick.span.masks:
        mask = np.frombuffer(pick.span.masks[pick.ahead], np.uint8)
        banned = np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool)
        logits.masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)
    if _too_short(pick):
        endings = list(params.end_tokens | params.stop_tokens)
        held_back, logits[endings] = logits[endings], -torch.inf
        if logits.max() == -torch.inf:  # The grammar allows nothing else.
            logits[endings] = held_back
