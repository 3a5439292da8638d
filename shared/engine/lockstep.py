"""Keeps data-parallel replicas in step. They are scheduled separately but share the experts, so all
of them must run every forward pass together."""

from array import array

import torch
from torch import Tensor

from baton.shared.moe.exchange import choose_exchange
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Backend, Ops, Program
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import RankInfo


class Lockstep:
    """Before a forward pass, makes the ranks agree on their row counts and their token exchange.

    The counts cannot come with the step's plan, because a drafter's depend on what was accepted.
    """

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
        """Runs `program` on this replica's batch. A replica with no rows runs it too, for the sake
        of its experts, unless no replica has any."""
        counts = self._counts(batch)
        if not (tokens := sum(counts[::2])):
            return torch.empty(0)
        batch.rank_rows = self._rank_rows(counts[::2])
        batch.rank_output_rows = self._rank_rows(counts[1::2])
        batch.exchange = self._exchange or choose_exchange(self._rank_info.layout.ranks, tokens)
        return program(batch)

    def _counts(self, batch: Batch) -> list[int]:
        """Returns each replica's number of rows and of output rows, interleaved."""
        own = [len(batch.tokens), len(batch.output_rows)]
        if self._rank_info.layout.dp == 1:
            return own
        row = torch.tensor([own], dtype=torch.float32, device=self._device)
        return [int(count) for count in self._gather(Batch.of_states(row))[0].tolist()]

    def _rank_rows(self, replica_rows: list[int]) -> "array[int]":
        """Divides each replica's rows among its ranks."""
        divide = self._rank_info.tp_group.shards
        return array("i", [len(shard) for rows in replica_rows for shard in divide(rows)])
