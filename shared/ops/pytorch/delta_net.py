"""The gated delta net, one token after another."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops.batch import NO_STATE, Batch
from baton.shared.ops.recurrent import STRIP, DeltaNetInputs, DeltaNetWeights


def delta_net(batch: Batch, x: DeltaNetInputs, weights: DeltaNetWeights, states: Tensor) -> Tensor:
    """`states` is [slots, key heads, state size]."""
    out, first, numbers = x.v.new_empty(x.v.shape), 0, iter(batch.state_segments)
    for end, source, target in zip(numbers, numbers, numbers, strict=True):
        states[target] = 0 if source == NO_STATE else states[source]
        rows = DeltaNetInputs(*(each[first:end] for each in x))
        out[first:end], first = _advance(rows, weights, states[target]), end
    return out


def _advance(x: DeltaNetInputs, weights: DeltaNetWeights, state: Tensor) -> Tensor:
    (heads, taps, channels), dim = weights.taps.shape, x.k.shape[-1]
    history = state[:, : (taps - 1) * channels].view(heads, taps - 1, channels)
    matrices = state[:, (taps - 1) * channels :].view(heads, -1, dim, STRIP)
    inputs = torch.cat((history, torch.cat((x.q, x.k, x.v), -1).transpose(0, 1)), 1)
    history[:] = inputs[:, 1 - taps :]
    mixed = functional.silu((inputs.unfold(1, taps, 1) * weights.taps.mT[:, None]).sum(-1))
    q, k, v = mixed.transpose(0, 1).split([dim, dim, channels - 2 * dim], -1)
    q, k = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (q, k))
    times = functional.softplus(x.times + weights.time_biases.view(heads, -1))
    decays, strengths = (
        each.repeat_interleave(matrices.shape[1] // each.shape[-1], -1)[..., None, None]
        for each in ((times * weights.rates.view(heads, -1)).exp(), x.strengths.sigmoid())
    )
    out = []
    for row in range(len(q)):
        key, value = k[row, :, None, None], v[row].reshape(heads, -1, 1, STRIP)
        matrices *= decays[row]
        matrices += key.mT * (value - key @ matrices) * strengths[row]
        out.append((q[row, :, None, None] @ matrices).flatten(1))
    return torch.stack(out).mul_(dim**-0.5)
