"""Sampling and logprobs with the bits of csrc/sampling.cpp, for a whole batch at once.

A kernel computes the tokens' weights. Their sums are exact in any order, so torch can do the rest.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.shared.ops.interface import Draw
from baton.shared.ops.triton.kernels.rowwise import token_weights
from baton.shared.ops.triton.launch import Launcher, view
from baton.shared.ops.triton.step import uploaded

_MOST_LOGITS = 1 << 23  # at a time, because ranking takes about 50 bytes for each


def sample(launch: Launcher, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    """The host waits once, for all the tokens."""
    tokens, most = _rankable(logits).argmax(1), max(1, _MOST_LOGITS // logits.shape[1])
    for is_ranked in (False, True):
        rows = [i for i, draw in enumerate(draws) if draw.temperature and _cuts(draw) == is_ranked]
        for first in range(0, len(rows), most):
            own = rows[first : first + most]
            places = uploaded(np.array(own), logits.device)
            settings = uploaded(np.array([draws[i] for i in own], np.float64), logits.device)
            tokens[places] = _drawn(launch, logits[places], settings, is_ranked)
    return tokens.tolist()


def logprobs(launch: Launcher, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    tokens = [token, *(_ranking(logits)[:top].tolist() if top else ())]
    total = float(_weights(launch, logits[None], logits.new_ones(1)).sum())
    heights = (logits[tokens] - _rankable(logits).max()).cpu().double()
    return list(zip(tokens, (heights - _log(total)).float().tolist(), strict=True))


def _cuts(draw: Draw) -> bool:
    return draw.top_k > 0 or draw.top_p < 1 or draw.min_p > 0


def _rankable(logits: Tensor) -> Tensor:
    """Makes NaN rank with -inf."""
    return logits.nan_to_num(-math.inf, math.inf, -math.inf)


def _ranking(logits: Tensor) -> Tensor:
    return (_rankable(logits) + 0).argsort(dim=-1, descending=True, stable=True)  # -0 becomes 0.


def _weights(launch: Launcher, logits: Tensor, factors: Tensor) -> Tensor:
    out = launch.new(*logits.shape, dtype=torch.float64)
    launch.tiled(token_weights, out, view(logits), _rankable(logits).amax(1), factors, view(out))
    return out


def _drawn(launch: Launcher, logits: Tensor, settings: Tensor, is_ranked: bool) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = settings.T[..., None]
    weights = _weights(launch, logits, temperature.reciprocal().float().flatten())
    if not is_ranked:
        return _walk(weights, uniform)[:, 0]
    order = _ranking(logits)
    weights = _kept(weights.gather(1, order), top_k, top_p, min_p)
    return order.gather(1, _walk(weights, uniform))[:, 0]


def _kept(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Zeroes the weights that are cut off. They are in order of rank."""
    count, has_k = weights.shape[1], top_k > 0
    weights = weights * (~has_k | (torch.arange(count, device=weights.device) < top_k))
    total = weights.sum(1, keepdim=True)
    negligible = 0.99 * (1 - top_p) * total / torch.full_like(total, count)
    is_light = weights < torch.where(has_k, min_p, negligible.maximum(min_p)).float()
    weights = weights * ~torch.where(has_k, is_light.cumsum(1) > 0, is_light)
    return weights * (weights.cumsum(1) - weights < top_p * total)


def _walk(weights: Tensor, uniform: Tensor) -> Tensor:
    running = weights.cumsum(1)
    passed = (running <= uniform * running[:, -1:]).sum(1, keepdim=True)
    return passed % weights.shape[1]  # It passes them all only if no token has a weight.


def _log(x: float) -> float:
    """As in csrc/elementary.h."""
    half, power = math.frexp(x)
    z, series = (2 * half - 1) / (2 * half + 1), 0.0
    for k in range(25, 0, -2):
        series = 2 / k + series * (z * z)
    return (power - 1) * 0.6931471805599453 + series * z
