"""Each operation in a few lines of torch."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops.batch import Batch
from baton.shared.ops.indexing import IndexQueries
from baton.shared.ops.interface import (
    SILU,
    Activation,
    Cache,
    CacheSpec,
    Matrices,
    Ops,
    Routing,
    RoutingRule,
    Scoring,
    StateSpec,
    StreamRule,
)
from baton.shared.ops.pytorch import attention
from baton.shared.ops.pytorch.collectives import TorchCollectives
from baton.shared.ops.pytorch.delta_net import delta_net
from baton.shared.ops.pytorch.packing import unpack
from baton.shared.ops.pytorch.streams import stream_weights
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetWeights
from baton.shared.parallel.communicators import Communicators


def ranked(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, but a tie goes to the lowest index."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], indices[..., :count]


_SCORES: dict[Scoring, Callable[[Tensor], Tensor]] = {
    Scoring.SOFTMAX: lambda logits: logits.softmax(-1),
    Scoring.SIGMOID: torch.sigmoid,
    Scoring.SQRT_SOFTPLUS: lambda logits: functional.softplus(logits).sqrt(),
}


def _activate(f: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if f == SILU:
        return functional.silu(gate) * up
    gate, up = gate.clamp(max=f.limit), up.clamp(-f.limit, f.limit)
    return gate * (gate * (f.slope + f.cubic * gate * gate)).sigmoid() * (up + f.offset)


def _multiply(x: Tensor, weights: Matrices, index: int) -> Tensor:
    encoding = weights.format.encoding
    x = x if weights.order is None else x[..., weights.order[index]]
    y = functional.linear(encoding.round_inputs(x), encoding.decode(unpack(weights, index))).float()
    if weights.bias is not None:
        y += weights.bias[index].flatten()
    if weights.format.gated:
        return _activate(weights.activation, *y.chunk(2, dim=-1))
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
        self._reaches: dict[tuple[int, int], attention.Reach] = {}
        self._positions = self._indices(batch.positions.tolist())

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _storage(self, spec: CacheSpec) -> Tensor:
        return self._caches[spec].storage

    def _keys(self, spec: CacheSpec) -> attention.Keys:
        kind = spec.window, spec.rate
        if kind not in self._reaches:
            self._reaches[kind] = attention.Reach(self._batch, *kind, self._device)
        return attention.Keys(spec, self._storage(spec), self._reaches[kind])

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

    def add(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
        return x + y if factor is None else (x + y) * factor

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        return _activate(activation, gate, up)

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

    def rotary_angles(self, frequencies: Tensor, scale: float, offset: int = 0) -> Tensor:
        angles = (self._positions[:, None] + offset).float() * frequencies.to(self._device)
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * scale

    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: CacheSpec,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys = self._keys(cache)
        if k is not None and v is not None:
            keys.write(torch.cat((k, v), dim=-1))
        return attention.grouped(q, keys, scale, sinks)

    def store(self, x: Tensor, cache: CacheSpec) -> None:
        self._keys(cache).write(x[:, None])

    def pool_groups(self, cache: CacheSpec, biases: Tensor, width: int) -> Tensor:
        return attention.pooled(self._keys(cache), self._batch, biases, width)

    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        keys = self._keys(cache)

        def top_keys(queries: IndexQueries, first_sequence: int) -> Tensor:
            out = queries.limits.new_full((*queries.limits.shape, picks), -1)
            for i, limits in enumerate(queries.limits[..., None]):
                own = keys.read(keys.reach.contexts[first_sequence + i].slots[: int(limits.max())])
                products = queries.q[i].to(own.dtype).float() @ own[:, 0].float().T
                scores = (queries.weights[i, ..., None] * products.relu()).sum(1)
                unseen = torch.arange(len(own), device=self._device) >= limits
                best = ranked(scores.masked_fill(unseen, -torch.inf), picks)[1].sort().values
                out[i, :, : best.shape[1]] = best.masked_fill(best >= limits, -1)
            return out

        return self._batch.select_keys(top_keys, q, weights, picks, cache.rate)

    def latent_attention(
        self,
        q: Tensor,
        cache: CacheSpec | None,
        width: int,
        scale: float,
        selection: Tensor | None,
        recent: CacheSpec | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        pairs = (recent, None), (cache, selection)
        sources = [(self._keys(spec), picks) for spec, picks in pairs if spec]
        return attention.latent(q, sources, width, scale, sinks)

    def stream_weights(
        self, logits: Tensor, scales: Tensor, biases: Tensor, rule: StreamRule
    ) -> Tensor:
        return stream_weights(logits, scales, biases, rule)

    def mix_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        n = streams.shape[1]
        square: Tensor = weights[:, 2 * n :].unflatten(1, (n, n))
        return weights[:, n : 2 * n, None] * y[:, None] + square.mT @ streams

    def delta_net(self, x: DeltaNetInputs, weights: DeltaNetWeights, state: StateSpec) -> Tensor:
        return delta_net(self._batch, x, weights, state.of(self._caches))

    def route(
        self,
        logits: Tensor,
        rule: RoutingRule,
        bias: Tensor | None = None,
        gains: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> Routing:
        scores = _SCORES[rule.scoring](logits)
        merits = (logits if bias is None else scores + bias).unflatten(1, (rule.groups, -1))
        order = ranked(ranked(merits, rule.group_ranked_by)[0].sum(-1), rule.groups)[1]
        dropped = order.argsort(-1) >= rule.kept_groups
        choices = ranked(
            merits.masked_fill(dropped[..., None], -torch.inf).flatten(1), rule.chosen
        )[1]
        choices = choices if fixed is None else fixed[:, : rule.chosen].long()
        weights = scores.gather(1, choices)
        if rule.normalized:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        weights *= rule.scale
        return Routing(choices.int(), weights if gains is None else weights * gains[choices])

    def count(self, choices: Tensor, loads: Tensor) -> None:
        loads.index_add_(0, choices.flatten(), torch.ones_like(choices).flatten())

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        y = (x * weights[..., None]).sum(1) * scale
        return y if residual is None else residual + y

    def keep_outputs(self, x: Tensor) -> Tensor:
        self.comm.rank_rows = self._batch.rank_output_rows
        return x[self._indices(self._batch.output_rows.tolist())]
