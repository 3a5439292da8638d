"""Attention in torch, one sequence at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops import int8_rows
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import CacheSpec


class Context(NamedTuple):
    """The keys that one sequence's rows can see."""

    rows: slice
    slots: Tensor  # [keys, rate]
    visible: Tensor  # [rows, keys]


class Reach:
    """Where a batch writes and reads in the caches of one window and rate."""

    def __init__(self, batch: Batch, window: int, rate: int, device: torch.device) -> None:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int64, device=device)

        size, positions = batch.block_size, indices(batch.positions)
        slots, starts, blocks = batch.slots, batch.block_starts, indices(batch.blocks)
        if window:
            slots, starts = batch.window_slots, batch.window_starts
            blocks = indices(batch.window_blocks)
        within = torch.arange(rate, device=device)
        self.stored_rows = indices(
            [r for r, at in enumerate(batch.positions) if not (at + 1) % rate]
        )
        self.stored_slots = indices(slots)[self.stored_rows, None] + 1 - rate + within
        self.contexts: list[Context] = []
        for sequence, first_block in enumerate(starts):
            rows = batch.rows_of(sequence)
            first = max(0, batch.positions[rows.start] + 1 - window) if window else 0
            end = (batch.positions[rows.stop - 1] + 1) // rate
            keys = torch.arange(first, end, device=device)[:, None] * rate + within
            age = positions[rows, None] - keys[:, -1]
            visible = (age >= 0) & (age < window) if window else age >= 0
            own = blocks[first_block + keys // size] * size + keys % size
            self.contexts.append(Context(rows, own, visible))


class Keys(NamedTuple):
    """One cache, as one batch uses it. Rows in int8 are read as floats."""

    spec: CacheSpec
    storage: Tensor
    reach: Reach

    def write(self, x: Tensor) -> None:
        slots, own = self.reach.stored_slots, x[self.reach.stored_rows]
        if self.storage.dtype == torch.int8:
            own = int8_rows.encode(own, self.spec)
        self.storage[slots] = own.reshape(*slots.shape, *self.storage.shape[1:]).to(self.storage)

    def read(self, slots: Tensor) -> Tensor:
        """Returns [..., heads, width] for slots that are [..., rate]."""
        rows = self.storage[slots].transpose(-3, -2).flatten(-2)
        return int8_rows.decode(rows, self.spec) if rows.dtype == torch.int8 else rows


def grouped(q: Tensor, cache: Keys, scale: float, sinks: Tensor | None) -> Tensor:
    out = q.new_empty(q.shape)
    for rows, slots, mask in cache.reach.contexts:
        both = cache.read(slots).transpose(0, 1)[None]
        if sinks is not None:  # A sink is one more key, of zeros, whose bias is its logit.
            both = functional.pad(both, (0, 0, 0, 1))
            biases = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = _with_sinks(biases, sinks[:, None, None]).to(both.dtype)
        queries = q[rows].transpose(0, 1)[None].to(both.dtype)
        keys, values = both.chunk(2, dim=-1)
        out[rows] = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return out


def latent(
    q: Tensor,
    sources: Sequence[tuple[Keys, Tensor | None]],
    width: int,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """Attends to the keys of several caches at once. Each may come with a selection."""
    out = q.new_zeros(*q.shape[:2], width)
    for contexts in zip(*(cache.reach.contexts for cache, _ in sources), strict=True):
        rows, scores, values = contexts[0].rows, [], []
        for (cache, selection), (_, slots, visible) in zip(sources, contexts, strict=True):
            if selection is not None and len(slots):
                slots, visible = slots[selection[rows].clamp_min(0)], selection[rows] >= 0
            keys = cache.read(slots)[..., 0, :]  # [keys, key width], or that for each row
            products = q[rows].to(keys.dtype).float() @ keys.float().mT * scale
            scores.append(products.masked_fill(~visible[:, None], -torch.inf))
            values.append(keys[..., :width].float())
        logits = torch.cat(scores, dim=-1)
        weights = (logits if sinks is None else _with_sinks(logits, sinks[:, None])).softmax(-1)
        for own in values:
            part, weights = weights.tensor_split([own.shape[-2]], dim=-1)
            out[rows] += part @ own
    return out


def pooled(cache: Keys, batch: Batch, biases: Tensor, width: int) -> Tensor:
    """Implements `Ops.pool_groups`."""
    rate, values = biases.shape
    out, reach = biases.new_zeros(len(batch.tokens), width), rate * values // width
    for rows, slots, _ in cache.reach.contexts:
        for row in range(rows.start, rows.stop):
            if (batch.positions[row] + 1) % rate == 0:
                seen = slots[: len(slots) - (rows.stop - 1 - row)][-reach:]
                x, logits = cache.read(seen)[:, 0].float().chunk(2, dim=-1)
                logits = logits + biases.repeat(len(seen) // rate, 1)
                x, logits = (
                    torch.cat((t[:-rate, :width], t[-rate:, -width:])) for t in (x, logits)
                )
                out[row] = (x * logits.softmax(0)).sum(0)
    return out


def _with_sinks(logits: Tensor, sinks: Tensor) -> Tensor:
    return torch.cat((logits, sinks.expand(*logits.shape[:-1], 1)), dim=-1)
