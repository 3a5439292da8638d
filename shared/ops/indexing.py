"""The interface between sparse attention's scoring kernel and the ways of batching it, which the
prefill and decode packages supply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class IndexQueries:
    """The indexer's inputs for some query tokens. They are one record, so that padding or slicing
    cannot reach one tensor and miss another."""

    q: Tensor  # [..., heads, width]
    weights: Tensor  # [..., heads]
    limits: Tensor  # [...] int32: how many keys the token sees

    def map(self, change: Callable[[Tensor], Tensor]) -> "IndexQueries":
        return IndexQueries(change(self.q), change(self.weights), change(self.limits))

    def rows(self, rows: slice) -> "IndexQueries":
        return self.map(lambda part: part[rows])


class TopKeys(Protocol):
    """A back end's scoring kernel."""

    def __call__(self, queries: IndexQueries, first_sequence: int) -> Tensor:
        """Takes [sequences, n] queries of consecutive sequences of the batch. Returns their best
        positions as [sequences, n, picks], ascending, and padded with -1 where a token sees too
        few."""


class Indexer(Protocol):
    """A way of batching calls to `TopKeys`."""

    def __call__(
        self, top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], first_sequence: int
    ) -> Tensor:
        """Returns [rows, picks] for flat queries. `lengths` has each sequence's number of rows."""


@dataclass(frozen=True)
class Indexers:
    """An indexer for a batch's decoding sequences, which come first, and one for its prompts."""

    decodes: Indexer
    prompts: Indexer

    def select(
        self, top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], decodes: int
    ) -> Tensor:
        cut, picks = sum(lengths[:decodes]), []
        if decodes:
            picks.append(self.decodes(top_keys, queries.rows(slice(cut)), lengths[:decodes], 0))
        if decodes < len(lengths):
            rest = queries.rows(slice(cut, None))
            picks.append(self.prompts(top_keys, rest, lengths[decodes:], decodes))
        return torch.cat(picks)
