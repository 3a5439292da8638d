"""The token exchange in fixed places, between threads that stand in for ranks."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.selection import select_backend
from baton.shared.ops.triton.launch import INTERPRETED, Launch
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from baton.shared.parallel.torch_communicator import TorchCommunicator
from tests.support.kernels import packed, run

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the ranks would share a GPU")
RANK_ROWS, HIDDEN, EXPERTS = [3, 0, 1, 2], 17, 6


@pytest.mark.parametrize(("etp", "redundant"), [(1, 2), (2, 0)])
def test_experts_on_other_ranks_give_the_bits_of_local_ones(triton, monkeypatch, etp, redundant):
    """A rank has no rows, slices are uneven or experts have copies, and inputs are reordered."""
    stack, x = torch.randn(EXPERTS, HIDDEN, HIDDEN), torch.randn(sum(RANK_ROWS), HIDDEN)
    choices = torch.rand(len(x), EXPERTS).argsort()[:, :2].int().contiguous()
    orders, store = torch.rand(EXPERTS, HIDDEN).argsort().int(), dist.HashStore()
    guarded, turns = Launch.run, ThreadPoolExecutor(1)  # The guard knows one launch at a time.
    monkeypatch.setattr(Launch, "run", lambda launch: turns.submit(guarded, launch).result())

    def matrices(on, experts, columns):
        form = MatrixFormat(len(columns), HIDDEN, Floats(torch.float32))
        return packed(on, stack[list(experts)][:, columns], form, order=orders[list(experts)])

    def on_rank(rank):
        info = RankInfo(ParallelLayout(dp=4, etp=etp, redundant=redundant), rank)
        expert_map = ExpertMap(info, EXPERTS, triton.device)
        weights = matrices(triton, expert_map.local_experts, info.etp_group.shard(HIDDEN))
        own = x.split(RANK_ROWS)[rank], choices.split(RANK_ROWS)[rank], expert_map

        def forward(ops):
            return ops.comm.run_experts(
                *own, lambda work: ops.grouped_linear(work.x, weights, work.experts, work.sources)
            )

        link = TorchCommunicator(store, rank, 4, "127.0.0.1", triton.device)
        batch = Batch(16, rank_rows=array("i", RANK_ROWS), exchange="low_latency")
        links.append(link)
        return triton.prepare(forward, {}, 4, Communicators({info.world: link}))(batch)

    links = []
    with turns, ThreadPoolExecutor(4) as ranks:
        try:
            results = torch.cat(list(ranks.map(on_rank, range(4), timeout=60)))
        finally:
            for link in links:
                link.abort()
    for link in links:
        link.close()
    native = select_backend("cpu", "auto")
    whole = matrices(native, range(EXPERTS), range(HIDDEN))
    assert results.equal(run(native, lambda ops: ops.grouped_linear(x, whole, choices), len(x)))
