"""Replicas schedule apart but share the experts, so they run every program together."""

from array import array

import torch
from torch import Tensor

from baton.shared.moe.exchange import choose_exchange
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Backend, Ops, Program
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import RankInfo


class Lockstep:
    """The counts cannot come with the step's plan: a drafter's depend on what was accepted."""

    def __init__(self, rank_info: RankInfo, backend: Backend, communicators: Communicators) -> None:
        def gather(ops: Ops) -> Tensor:
            return ops.comm.gather_columns(
                ops.hidden(2), rank_info.dp_group, 2 * rank_info.layout.dp
            )

        self._rank_info = rank_info
        self._exchange = communicators.exchange
        self._device = backend.device
        self._gather = backend.prepare(gather, {}, 1, communicators)

    def run(self, program: Program, batch: Batch) -> Tensor:
        """A replica with no rows runs too, unless none has any."""
        counts = self._counts(batch)
        if not (tokens := sum(counts[::2])):
            return torch.empty(0)
        batch.rank_rows, batch.rank_output_rows = (
            self._rank_rows(counts[::2]),
            self._rank_rows(counts[1::2]),
        )
        batch.exchange = self._exchange or choose_exchange(self._rank_info.layout.ranks, tokens)
        return program(batch)

    def _counts(self, batch: Batch) -> list[int]:
        """Each replica's rows and output rows."""
        own = [len(batch.tokens), len(batch.output_rows)]
        if self._rank_info.layout.dp == 1:
            return own
        row = torch.tensor([own], dtype=torch.float32, device=self._device)
        return [int(count) for count in self._gather(Batch.of_states(row))[0].tolist()]

    def _rank_rows(self, replica_rows: list[int]) -> "array[int]":
        divide = self._rank_info.tp_group.shards
        return array("i", [len(share) for rows in replica_rows for share in divide(rows)])
