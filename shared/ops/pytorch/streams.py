"""The weights of hyper-connections in torch."""

import torch
from torch import Tensor

from baton.shared.ops.interface import StreamRule


def stream_weights(logits: Tensor, scales: Tensor, biases: Tensor, rule: StreamRule) -> Tensor:
    n, epsilon = rule.streams, rule.epsilon
    parts = (torch.arange(len(biases), device=logits.device) // n).clamp(max=2)
    reads, writes, square = (logits * scales[parts] + biases).tensor_split([n, 2 * n], dim=1)
    if len(biases) > n:
        square = square.unflatten(1, (n, n)).softmax(2) + epsilon
        for dim in [1, *[2, 1] * (rule.rounds - 1)]:
            square = square / (square.sum(dim, keepdim=True) + epsilon)
    return torch.cat((reads.sigmoid() + epsilon, 2 * writes.sigmoid(), square.flatten(1)), dim=1)
