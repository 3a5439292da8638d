"""Records movement between ranks: as kernels for a team on one host, and otherwise as returns to
Python and torch.distributed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.shared.moe.directory import Directory
from baton.shared.moe.exchange import Trip
from baton.shared.ops.batch import Batch
from baton.shared.ops.movement import Movement, Products
from baton.shared.ops.native.library import Value
from baton.shared.ops.native.tape import Tape
from baton.shared.ops.plain.movement import TorchMovement
from baton.shared.parallel.layout import Team
from baton.shared.parallel.network import Network
from baton.shared.parallel.pipes import Pipes


class RecordedMovement(Movement):
    def __init__(self, tape: Tape, network: Network) -> None:
        self.outputs_only = False  # at this point of the recording
        self._tape = tape
        self._new = tape.arena.new
        self._network = network

    def _pipes(self, team: Team) -> Sequence[Value]:
        """A kernel's arguments for the team, or none if it has no shared memory."""
        link = self._network.links[team]
        if not isinstance(link, Pipes):
            return ()
        return link.memory, link.members, link.place, link.may_spin

    def _add_torch(
        self, move: Callable[..., Sequence[Tensor]], outs: Sequence[Tensor], *inputs: Tensor
    ) -> None:
        """`move` takes a `TorchMovement` and the inputs."""
        network, outputs_only = self._network, self.outputs_only

        def compute(batch: Batch, *inputs: Tensor) -> Sequence[Tensor]:
            shares = batch.output_shares if outputs_only else batch.shares
            return move(TorchMovement(network, batch.exchange, shares), *inputs)

        self._tape.add_python(compute, outs, *inputs)

    def _gather_columns(self, x: Tensor, team: Team, total: int) -> Tensor:
        out = self._new(*x.shape[1:-1], total, rows=len(x))
        if pipes := self._pipes(team):
            self._tape.add("gather_columns", *pipes, x, out)
        else:
            self._add_torch(lambda move, x: [move.gather_columns(x, team, total)], [out], x)
        return out

    def _own_rows(self, x: Tensor, replica: Team) -> Tensor:
        out = self._new(x.shape[1])
        self._tape.add("own_rows", replica.ranks[0], replica.rank, x, out)
        return out

    def _gather_rows(self, x: Tensor, replica: Team) -> Tensor:
        out = self._new(x.shape[1])
        if pipes := self._pipes(replica):
            self._tape.add("gather_rows", *pipes, replica.ranks[0], x, out)
        else:
            self._add_torch(lambda move, x: [move.gather_rows(x, replica)], [out], x)
        return out

    def round_trip(
        self, x: Tensor, choices: Tensor, directory: Directory, run: Callable[[Products], Tensor]
    ) -> Tensor:
        rank_info, hidden, chosen = directory.rank_info, x.shape[1], choices.shape[1]
        most = len(x) * rank_info.layout.dp
        numbers = (self._new(1, dtype=torch.int32, rows=most * chosen) for _ in range(2))
        work = Products(self._new(hidden, rows=most), *numbers)
        out = self._new(chosen, hidden)
        if pipes := self._pipes(rank_info.everyone):
            layout = *pipes, directory.slots_a_group, rank_info.layout.etp
            slots = self._new(chosen, dtype=torch.int32)
            counts = self._new(rank_info.layout.ranks, dtype=torch.int32, rows=1)
            add = self._tape.add
            add("assign_slots", rank_info.rank, choices, directory.copies, slots)
            add("dispatch", *layout, x, slots, work.x, work.sources, work.experts, counts)
            add("collect", *layout, run(work), counts, slots, out)
            return out
        under_way: list[Trip] = []

        def start(move: TorchMovement, x: Tensor, choices: Tensor) -> Products:
            under_way.append(move.start_trip(x, choices, directory))
            return under_way[0].products

        self._add_torch(start, work, x, choices)
        self._add_torch(lambda _, results: [under_way.pop().back(results)], [out], run(work))
        return out
