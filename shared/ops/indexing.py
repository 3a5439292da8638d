"""The seam between sparse attention's scoring op and the roles' ways of batching it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class IndexQueries:
    """Everything that belongs to a query token. It is one record, so that no change of layout can
    reach one part and miss another."""

    q: Tensor  # [..., heads, width]
    weights: Tensor  # [..., heads]
    limits: Tensor  # [...] int32: how many positions the token sees

    def map(self, change: Callable[[Tensor], Tensor]) -> "IndexQueries":
        return IndexQueries(change(self.q), change(self.weights), change(self.limits))

    def rows(self, rows: slice) -> "IndexQueries":
        return self.map(lambda part: part[rows])


class TopKeys(Protocol):
    def __call__(self, queries: IndexQueries, first_sequence: int) -> Tensor:
        """For [sequences, n] queries of consecutive sequences of the batch: [sequences, n, picks]
        positions in ascending order, then -1 where a token sees too few."""


class Indexer(Protocol):
    def __call__(
        self, top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], first_sequence: int
    ) -> Tensor:
        """[rows, picks] for flat queries, of which consecutive sequences have `lengths` each."""


@dataclass(frozen=True)
class Indexers:
    """A batch's streams come first, then its prompts. Each kind goes to its role's indexer."""

    streams: Indexer
    prompts: Indexer

    def select(
        self, top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], streams: int
    ) -> Tensor:
        cut, picks = sum(lengths[:streams]), []
        if streams:
            picks.append(self.streams(top_keys, queries.rows(slice(cut)), lengths[:streams], 0))
        if streams < len(lengths):
            rest = queries.rows(slice(cut, None))
            picks.append(self.prompts(top_keys, rest, lengths[streams:], streams))
        return torch.cat(picks)
