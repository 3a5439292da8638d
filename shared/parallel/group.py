"""A team's collectives on torch.distributed. They move rows and never add them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Group:
    def __init__(self, handle: dist.ProcessGroup) -> None:
        self._handle = handle

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Each member's rows. The collective needs equal sizes, so they travel padded."""
        padded = x.new_empty(max(counts), *x.shape[1:])
        padded[: len(x)] = x
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            dist.all_gather(parts, padded, self._handle)
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Each member in turn gets `sent` rows of x, and gives `received` rows of the result."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), list(received), list(sent), self._handle)
        return out
