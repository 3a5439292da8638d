"""Batches sparse attention's indexer for decoding sequences. With speculation they bring different
numbers of tokens, so they are padded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.ops.indexing import IndexQueries, TopKeys


@dataclass(frozen=True)
class Padding:
    """Converts between flat rows and the padded shape [batch, next_n]."""

    real: Tensor  # [batch, next_n] bool: False for padding

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Padding":
        return cls((torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device))

    def apply(self, queries: IndexQueries) -> IndexQueries:
        """Pads the queries with rows of zeros. Such a row has a limit of 0, so it scores
        nothing."""
        return queries.map(self._pad)

    def _pad(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(*self.real.shape, *flat.shape[1:])
        padded[self.real] = flat
        return padded

    def remove(self, padded: Tensor) -> Tensor:
        return padded[self.real]


def padded_indexer(
    top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], first_sequence: int
) -> Tensor:
    """Scores the rows of all decoding sequences in one call."""
    if min(lengths) == max(lengths):
        even = queries.map(lambda flat: flat.unflatten(0, (len(lengths), -1)))
        return top_keys(even, first_sequence).flatten(0, 1)
    padding = Padding.of(lengths, queries.q.device)
    return padding.remove(top_keys(padding.apply(queries), first_sequence))
