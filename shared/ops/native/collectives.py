"""The native back end's collectives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.shared.moe.exchange import ExpertInputs, TokenExchange
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.batch import Batch
from baton.shared.ops.collectives import Collectives
from baton.shared.ops.native.library import Value
from baton.shared.ops.native.recording import Recording
from baton.shared.ops.pytorch.collectives import TorchCollectives
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import RankGroup
from baton.shared.parallel.ring_buffers import RingBuffers


class RecordedCollectives(Collectives):
    """Records each collective: as a kernel if its group shares memory, and otherwise as a return to
    Python that calls torch.distributed."""

    def __init__(self, recording: Recording, communicators: Communicators) -> None:
        self.outputs_only = False  # whether the recording has passed `keep_outputs`
        self._recording = recording
        self._new = recording.arena.new
        self._communicators = communicators

    def _ring_buffers(self, group: RankGroup) -> Sequence[Value]:
        """Returns a kernel's arguments for the group, or nothing if it has no shared memory."""
        link = self._communicators.links[group]
        return link if isinstance(link, RingBuffers) else ()

    def _add_torch(
        self, collective: Callable[..., Sequence[Tensor]], outs: Sequence[Tensor], *inputs: Tensor
    ) -> None:
        """Records a call of `collective` with a `TorchCollectives` and the inputs."""
        communicators, outputs_only = self._communicators, self.outputs_only

        def compute(batch: Batch, *inputs: Tensor) -> Sequence[Tensor]:
            rank_rows = batch.rank_output_rows if outputs_only else batch.rank_rows
            return collective(TorchCollectives(communicators, batch.exchange, rank_rows), *inputs)

        self._recording.add_python(compute, outs, *inputs)

    def _gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor:
        out = self._new(*x.shape[1:-1], total, rows=len(x))
        if buffers := self._ring_buffers(group):
            self._recording.add("gather_columns", *buffers, x, out)
        else:
            self._add_torch(lambda comm, x: [comm.gather_columns(x, group, total)], [out], x)
        return out

    def _shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        out = self._new(x.shape[1])
        self._recording.add("shard_rows", tp_group.ranks[0], tp_group.rank, x, out)
        return out

    def _gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        out = self._new(x.shape[1])
        if buffers := self._ring_buffers(tp_group):
            self._recording.add("gather_rows", *buffers, tp_group.ranks[0], x, out)
        else:
            self._add_torch(lambda comm, x: [comm.gather_rows(x, tp_group)], [out], x)
        return out

    def run_experts(
        self,
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
        run: Callable[[ExpertInputs], Tensor],
    ) -> Tensor:
        rank_info, hidden, chosen = expert_map.rank_info, x.shape[1], choices.shape[1]
        most = len(x) * rank_info.layout.dp
        numbers = (self._new(1, dtype=torch.int32, rows=most * chosen) for _ in range(2))
        work = ExpertInputs(self._new(hidden, rows=most), *numbers)
        out = self._new(chosen, hidden)
        if buffers := self._ring_buffers(rank_info.world):
            layout = *buffers, expert_map.slots_per_group, rank_info.layout.etp
            slots = self._new(chosen, dtype=torch.int32)
            counts = self._new(rank_info.layout.ranks, dtype=torch.int32, rows=1)
            add = self._recording.add
            add("assign_slots", rank_info.rank, choices, expert_map.copies, slots)
            add("dispatch", *layout, x, slots, work.x, work.sources, work.experts, counts)
            add("collect", *layout, run(work), counts, slots, out)
            return out
        in_flight: list[TokenExchange] = []

        def start(comm: TorchCollectives, x: Tensor, choices: Tensor) -> ExpertInputs:
            in_flight.append(comm.start_exchange(x, choices, expert_map))
            return in_flight[0].inputs

        self._add_torch(start, work, x, choices)
        self._add_torch(lambda _, results: [in_flight.pop().send_back(results)], [out], run(work))
        return out
