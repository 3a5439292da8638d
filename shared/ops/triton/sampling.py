"""Launches sampling and logprobs, which have the bits of csrc/sampling.cpp."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.shared.ops.interface import Draw
from baton.shared.ops.triton.kernels import sampling as kernels
from baton.shared.ops.triton.launch import Launcher, View, cover, view
from baton.shared.ops.triton.step import uploaded

_MOST_LISTED = 1 << 24  # tokens at a time, each of which takes 12 bytes
_MOST_COLUMNS = 2048


def sample(launch: Launcher, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Returns the tokens on the device."""
    rows, width = logits.shape
    tokens, most = launch.new(rows, dtype=torch.int32), max(rows, 1)
    lists: list[View | None] = [None, None]
    settings = uploaded(np.array(draws, np.float64).reshape(rows, len(Draw._fields)), launch.device)
    if any(map(_cuts, draws)):
        most = min(most, max(16, _MOST_LISTED // width // 16 * 16))  # That keeps the alignment.
        lists = [view(each) for each in _lists(launch, most, width)]
    for first in range(0, rows, most):
        own = slice(first, first + most)
        operands = view(logits[own]), view(settings[own]), *lists, tokens[own]
        launch(kernels.sample, (len(tokens[own]),), *operands, **_settings(width))
    return tokens


def likeliest_tokens(launch: Launcher, logits: Tensor, token: int, top: int) -> Tensor:
    """Returns what `logprobs` needs to know of one row, on the device."""
    top = min(top, width := len(logits))
    out = launch.new(3 + 2 * top, dtype=torch.float64)
    operands = logits.contiguous(), *_lists(launch, width), out, token, top
    launch(kernels.likeliest_tokens, (1,), *operands, **_settings(width))
    return out


def logprobs(launch: Launcher, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    total, largest, own, *pairs = likeliest_tokens(launch, logits, token, top).tolist()
    best = sorted(zip(map(int, pairs[::2]), pairs[1::2], strict=True), key=lambda pair: -pair[1])
    tokens, scores = zip((token, own), *best, strict=True)
    heights = torch.tensor(scores, dtype=torch.float32) - largest
    return list(zip(tokens, (heights.double() - _log(total)).float().tolist(), strict=True))


def _cuts(draw: Draw) -> bool:
    return draw.temperature != 0 and (draw.top_k > 0 or draw.top_p < 1 or draw.min_p > 0)


def _lists(launch: Launcher, *shape: int) -> tuple[Tensor, Tensor]:
    """Returns room for keys and for weights."""
    return launch.new(*shape, dtype=torch.int64), launch.new(*shape)


def _settings(width: int) -> dict[str, Any]:
    columns = min(cover(width, 64), _MOST_COLUMNS)
    return {"V": width, "BITS": width.bit_length(), "C": columns, "num_warps": 8, "maxnreg": 255}


def _log(x: float) -> float:
    """The natural logarithm, with the bits of csrc/elementary.h."""
    half, power = math.frexp(x)
    z, series = (2 * half - 1) / (2 * half + 1), 0.0
    for k in range(25, 0, -2):
        series = 2 / k + series * (z * z)
    return (power - 1) * 0.6931471805599453 + series * z
