"""The token exchange on torch.distributed: rows go to their experts' ranks, and outputs come back.

The kinds of exchange differ in how rows get to the experts. The way back is the same for all,
because by then both ends know every size. csrc/exchange.cpp does the same within a host.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.moe.expert_map import ExpertMap
from baton.shared.parallel.torch_communicator import TorchCommunicator

MOST_FIXED_ROWS = 4096  # the most rows in all ranks' `low_latency` buffers together

# An exchange takes the communicator, the rows, which ranks need each row, and every rank's number
# of rows. It returns the rows that arrived, and how many came from each rank. A row that is all -1
# is padding.
Exchange = Callable[
    [TorchCommunicator, Tensor, Tensor, Sequence[int]], tuple[Tensor, Sequence[int]]
]


def all_gather(
    communicator: TorchCommunicator, rows: Tensor, needed: Tensor, rank_rows: Sequence[int]
) -> tuple[Tensor, Sequence[int]]:
    """Sends every row to every rank."""
    return torch.cat(communicator.all_gather(rows, rank_rows)), rank_rows


def high_throughput(
    communicator: TorchCommunicator, rows: Tensor, needed: Tensor, rank_rows: Sequence[int]
) -> tuple[Tensor, Sequence[int]]:
    """Sends the counts first, and then each row once to each rank that needs it."""
    sent, ones = needed.sum(1), [1] * len(rank_rows)
    received = communicator.all_to_all(sent, ones, ones).tolist()
    return communicator.all_to_all(rows[needed.nonzero()[:, 1]], sent.tolist(), received), received


def low_latency(
    communicator: TorchCommunicator, rows: Tensor, needed: Tensor, rank_rows: Sequence[int]
) -> tuple[Tensor, Sequence[int]]:
    """Sends buffers with a fixed place for every row, so that no counts need to go first."""
    buffers = torch.where(needed[..., None], rows, -1).flatten(0, 1)
    return communicator.all_to_all(buffers, [len(rows)] * len(rank_rows), rank_rows), rank_rows


# In the order of `Exchange` in csrc/exchange.cpp.
EXCHANGES: dict[str, Exchange] = {
    each.__name__: each for each in (all_gather, high_throughput, low_latency)
}


def choose_exchange(ranks: int, tokens: int) -> str:
    """Chooses a step's exchange from the number of ranks and all their tokens, which every rank
    knows, so all choose alike.

    Skipping the round of counts wins until the fixed buffers grow large. `all_gather` has no clear
    win at any size, so it is never chosen.
    """
    return "low_latency" if ranks * tokens <= MOST_FIXED_ROWS else "high_throughput"


class ExpertInputs(NamedTuple):
    """The (token, expert) pairs that this rank's experts must compute."""

    x: Tensor  # [arrived rows, hidden]
    experts: Tensor  # [pairs, 1] int32: each pair's expert, as an index among this rank's
    sources: Tensor  # [pairs, 1] int32, ascending: each pair's row of x


class TokenExchange:
    """One layer's exchange in one step. Making it sends the rows out, and `inputs` has the work
    that arrived for this rank's experts."""

    def __init__(
        self,
        communicator: TorchCommunicator,
        exchange: str,
        rank_rows: Sequence[int],
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
    ) -> None:
        rank_info, size, self._hidden = expert_map.rank_info, expert_map.slots_per_group, x.shape[1]
        self._communicator, self._rank_info = communicator, rank_info
        self._groups, arrived, slots, counts = _dispatch(
            communicator, EXCHANGES[exchange], rank_rows, x, choices, expert_map
        )
        here = slots // size == rank_info.ep_rank
        sources = here.nonzero()[:, :1]
        self.inputs = ExpertInputs(arrived, slots[here][:, None] % size, sources.int())
        ranks = torch.arange(len(rank_rows), device=x.device)
        owners = ranks.repeat_interleave(ranks.new_tensor(counts))[sources[:, 0]]
        self._owed: list[int] = owners.bincount(minlength=len(rank_rows)).tolist()

    def send_back(self, results: Tensor) -> Tensor:
        """Sends the experts' outputs to their tokens' ranks. Returns [rows, chosen, hidden] for
        this rank's own rows."""
        groups, columns = self._groups.flatten(), self._rank_info.etp_group.shards(self._hidden)
        places = groups.argsort(stable=True).split(
            groups.bincount(minlength=self._rank_info.layout.ep).tolist()
        )
        blocks = [(rows, part) for rows in places for part in columns]  # one from each rank
        sizes = [len(rows) * len(part) for rows, part in blocks]
        sent = [count * results.shape[-1] for count in self._owed]
        values = self._communicator.all_to_all(results.flatten(), sent, sizes).split(sizes)
        out = results.new_empty(len(groups), self._hidden)
        for (rows, part), block in zip(blocks, values, strict=True):
            out[rows, part.start : part.stop] = block.view(len(rows), len(part))
        return out.view(*self._groups.shape, self._hidden)


def run_in_fixed_places(
    communicator: TorchCommunicator,
    rank_rows: Sequence[int],
    x: Tensor,
    choices: Tensor,
    expert_map: ExpertMap,
    run: Callable[[ExpertInputs], Tensor],
) -> Tensor:
    """`low_latency` with fixed places on the way back too, so that no size depends on the choices
    and the host never waits for a GPU. Each expert group then returns a row for every pair. `run`
    gets all ranks' pairs, and must skip those whose expert is -1."""
    rank_info, size, chosen = expert_map.rank_info, expert_map.slots_per_group, choices.shape[1]
    groups, arrived, slots, _ = _dispatch(
        communicator, low_latency, rank_rows, x, choices, expert_map
    )
    experts = torch.where(slots // size == rank_info.ep_rank, slots % size, -1).reshape(-1, 1)
    sources = torch.arange(len(experts), dtype=torch.int32, device=x.device)[:, None] // chosen
    results = run(ExpertInputs(arrived, experts, sources))

    ep, pairs, hidden = rank_info.layout.ep, choices.numel(), x.shape[1]
    widths = [len(part) for part in rank_info.etp_group.shards(hidden)]
    sizes = [pairs * width for width in widths]
    sent = [rows * chosen * results.shape[-1] for rows in rank_rows]
    values = communicator.all_to_all(results.flatten(), sent, sizes * ep).view(ep, pairs * hidden)
    own = groups.flatten(), torch.arange(pairs, device=x.device)
    blocks = zip(values.split(sizes, 1), widths, strict=True)
    parts = [block.view(ep, pairs, width)[own] for block, width in blocks]
    return torch.cat(parts, 1).view(*choices.shape, hidden)


def _dispatch(
    communicator: TorchCommunicator,
    exchange: Exchange,
    rank_rows: Sequence[int],
    x: Tensor,
    choices: Tensor,
    expert_map: ExpertMap,
) -> tuple[Tensor, Tensor, Tensor, Sequence[int]]:
    """Sends the rows to their experts. Returns the expert group of each choice, the rows that
    arrived, their slots, and how many came from each rank."""
    slots, hidden = _assign_slots(choices, expert_map), x.shape[1]
    groups, ranks = (
        slots // expert_map.slots_per_group,
        torch.arange(len(rank_rows), device=x.device),
    )
    needed = (groups == ranks[:, None, None] // expert_map.rank_info.layout.etp).any(2)
    # A row and its slots travel as one message, viewed as int32 so that no bit changes.
    rows = torch.cat((x.view(torch.int32), slots), dim=1)
    rows, counts = exchange(communicator, rows, needed, rank_rows)
    return groups, rows[:, :hidden].view(x.dtype), rows[:, hidden:], counts


def _assign_slots(choices: Tensor, expert_map: ExpertMap) -> Tensor:
    """Turns chosen experts into slots. Successive rows take an expert's copies in turn."""
    copies = expert_map.copies[choices]
    turns = torch.arange(len(choices), device=choices.device) + expert_map.rank_info.rank
    return copies.gather(2, 1 + turns[:, None, None] % copies[..., :1])[..., 0]
