"""Batches sparse attention's indexer for prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.ops.indexing import IndexQueries, TopKeys


@dataclass(frozen=True)
class FlatIndexer:
    """Scores a prompt's rows in chunks of at most `max_scores` scores, so that memory does not grow
    with the square of the prompt's length."""

    max_scores: int = 1 << 22

    def __call__(
        self, top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], first_sequence: int
    ) -> Tensor:
        picks, end = [], 0
        for sequence, length in enumerate(lengths, first_sequence):
            start, end = end, end + length
            step = max(1, self.max_scores // max(1, int(queries.limits[end - 1])))
            for first in range(start, end, step):
                chunk = queries.rows(slice(first, min(first + step, end)))
                picks.append(top_keys(chunk.map(lambda part: part[None]), sequence)[0])
        return torch.cat(picks)
