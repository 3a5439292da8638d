"""Each operation in a few lines of torch."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops.batch import Batch
from baton.shared.ops.indexing import IndexQueries
from baton.shared.ops.interface import (
    Cache,
    CacheSpec,
    Matrices,
    Ops,
    Routing,
    RoutingRule,
    StateSpec,
)
from baton.shared.ops.pytorch.collectives import TorchCollectives
from baton.shared.ops.pytorch.delta_net import delta_net
from baton.shared.ops.pytorch.packing import unpack
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetWeights
from baton.shared.parallel.communicators import Communicators


def ranked(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, but a tie goes to the lowest index."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], indices[..., :count]


def _multiply(x: Tensor, weights: Matrices, index: int) -> Tensor:
    encoding = weights.format.encoding
    x = x if weights.order is None else x[..., weights.order[index]]
    y = functional.linear(encoding.round_inputs(x), encoding.decode(unpack(weights, index))).float()
    if weights.bias is not None:
        y += weights.bias[index].flatten()
    if weights.format.gated:
        gate, up = y.chunk(2, dim=-1)
        return functional.silu(gate) * up
    return y


class TorchOps(Ops):
    """`Ops` that compute at once, for one batch."""

    comm: TorchCollectives

    def __init__(
        self,
        batch: Batch,
        caches: Mapping[CacheSpec, Cache],
        device: torch.device,
        communicators: Communicators,
    ) -> None:
        self.comm = TorchCollectives(communicators, batch.exchange, batch.rank_rows)
        self._batch = batch
        self._caches = caches
        self._device = device
        self._positions = self._indices(batch.positions.tolist())
        self._slots = self._indices(batch.slots.tolist())

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _storage(self, spec: CacheSpec) -> Tensor:
        return self._caches[spec].storage

    @cached_property
    def _contexts(self) -> list[tuple[slice, Tensor, Tensor]]:
        """For each sequence: its rows, the slots of all its positions, and its causal mask."""
        batch, contexts = self._batch, []
        blocks, size = self._indices(batch.blocks.tolist()), batch.block_size
        for sequence, first_block in enumerate(batch.block_starts):
            rows = batch.rows_of(sequence)
            keys = torch.arange(batch.positions[rows.stop - 1] + 1, device=self._device)
            slots = blocks[first_block + keys // size] * size + keys % size
            contexts.append((rows, slots, keys <= self._positions[rows, None]))
        return contexts

    def embed(self, table: Tensor | Matrices, scale: float) -> Tensor:
        tokens = self._indices(self._batch.tokens.tolist())
        if isinstance(table, Matrices):
            return table.format.encoding.decode(unpack(table, 0, tokens)).float() * scale
        return table[tokens].float() * scale

    def hidden(self, width: int) -> Tensor:
        assert self._batch.hidden is not None
        return self._batch.hidden

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
    ) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if centered else x
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight
        return y if bias is None else y + bias

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((first, second), dim=-1)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        return gate.sigmoid() * x

    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        if x.ndim == 3:
            y = torch.stack([_multiply(x[:, h], weight, h) for h in range(x.shape[1])], 1) * scale
        else:
            y = _multiply(x, weight, 0) * scale
        return y if residual is None else residual + y

    def grouped_linear(
        self, x: Tensor, weights: Matrices, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        x = x if sources is None else x[sources[:, 0]]
        out = x.new_empty(choices.numel(), weights.format.outputs)
        inputs, sharing = x.flatten(0, -2), choices.shape[1] if x.ndim == 2 else 1
        flat = choices.flatten()
        for index, products in enumerate(flat.argsort().split(flat.bincount().tolist())):
            if len(products):
                out[products] = _multiply(inputs[products // sharing], weights, index)
        return out.view(*choices.shape, weights.format.outputs)

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = self._positions[:, None].float() * frequencies.to(self._device)
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * scale

    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheSpec, scale: float) -> Tensor:
        storage = self._storage(cache)
        storage[self._slots] = torch.cat((k, v), dim=-1).to(storage.dtype)
        out = q.new_empty(q.shape)
        for rows, slots, visible in self._contexts:
            keys, values = storage[slots].transpose(0, 1)[None].chunk(2, dim=-1)
            queries = q[rows].transpose(0, 1)[None].to(storage.dtype)
            out[rows] = functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        return out

    def store(self, x: Tensor, cache: CacheSpec) -> None:
        storage = self._storage(cache)
        storage[self._slots, 0] = x.to(storage.dtype)

    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        storage = self._storage(cache)

        def top_keys(queries: IndexQueries, first_sequence: int) -> Tensor:
            out = queries.limits.new_full((*queries.limits.shape, picks), -1)
            for i, limits in enumerate(queries.limits[..., None]):
                slots = self._contexts[first_sequence + i][1][: int(limits.max())]
                products = queries.q[i].to(storage.dtype).float() @ storage[slots, 0].float().T
                scores = (queries.weights[i, ..., None] * products.relu()).sum(1)
                unseen = torch.arange(len(slots), device=self._device) >= limits
                best = ranked(scores.masked_fill(unseen, -torch.inf), picks)[1].sort().values
                out[i, :, : best.shape[1]] = best.masked_fill(best >= limits, -1)
            return out

        return self._batch.select_keys(top_keys, q, weights, picks)

    def latent_attention(
        self, q: Tensor, cache: CacheSpec, width: int, scale: float, selection: Tensor | None
    ) -> Tensor:
        storage, out = self._storage(cache), q.new_empty(*q.shape[:2], width)
        for rows, slots, visible in self._contexts:
            if selection is not None:
                slots, visible = slots[selection[rows].clamp_min(0)], selection[rows] >= 0
            keys = storage[slots, 0].float()  # [keys, key width], or that for each row
            scores = q[rows].to(storage.dtype).float() @ keys.mT * scale
            out[rows] = (
                scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1) @ keys[..., :width]
            )
        return out

    def delta_net(self, x: DeltaNetInputs, weights: DeltaNetWeights, state: StateSpec) -> Tensor:
        return delta_net(self._batch, x, weights, state.of(self._caches))

    def route(self, logits: Tensor, rule: RoutingRule, bias: Tensor | None = None) -> Routing:
        scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
        merits = (logits if bias is None else scores + bias).unflatten(1, (rule.groups, -1))
        order = ranked(ranked(merits, rule.group_ranked_by)[0].sum(-1), rule.groups)[1]
        dropped = order.argsort(-1) >= rule.kept_groups
        choices = ranked(
            merits.masked_fill(dropped[..., None], -torch.inf).flatten(1), rule.chosen
        )[1]
        weights = scores.gather(1, choices)
        if rule.normalized:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return Routing(choices.int(), weights * rule.scale)

    def count(self, choices: Tensor, loads: Tensor) -> None:
        loads.index_add_(0, choices.flatten(), torch.ones_like(choices).flatten())

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor) -> Tensor:
        return residual + (x * weights[..., None]).sum(1) * scale

    def keep_outputs(self, x: Tensor) -> Tensor:
        self.comm.rank_rows = self._batch.rank_output_rows
        return x[self._indices(self._batch.output_rows.tolist())]
