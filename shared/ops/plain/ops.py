"""Each operation in a few lines of torch."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Cache, CacheSpec, Matrices, Ops, Routing
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.plain.quantize import dequantize, quantize


class TorchCache(Cache):
    def __init__(
        self, spec: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = slots, spec.heads, spec.width
        if device.type == "cpu":
            self.storage = lazy_zeros(*shape, dtype=dtype)
        else:
            self.storage = torch.empty(shape, dtype=dtype, device=device)

    def read(self, slots: Tensor, rows: Tensor) -> None:
        rows.copy_(self.storage[slots])

    def write(self, slots: Tensor, rows: Tensor) -> None:
        self.storage[slots] = rows.to(self.storage)


def ranked(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, but a tie goes to the lowest index."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], indices[..., :count]


def _multiply(x: Tensor, weights: Matrices, index: int) -> Tensor:
    matrix = weights.data[index]
    if weights.scales is None:
        y = functional.linear(x.to(matrix.dtype), matrix).float()
    else:
        x = dequantize(*quantize(x, weights.format.group))
        y = functional.linear(x, dequantize(matrix, weights.scales[index]))
    if weights.format.gated:
        gate, up = y.chunk(2, dim=-1)
        return functional.silu(gate) * up
    return y


class TorchOps(Ops):
    def __init__(
        self, batch: Batch, caches: Mapping[CacheSpec, Cache], device: torch.device
    ) -> None:
        self._batch = batch
        self._caches = caches
        self._device = device
        self._positions = self._indices(batch.positions.tolist())
        self._slots = self._indices(batch.slots.tolist())

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def _storage(self, spec: CacheSpec) -> Tensor:
        cache = self._caches[spec]
        assert isinstance(cache, TorchCache)
        return cache.storage

    @cached_property
    def _contexts(self) -> list[tuple[slice, Tensor, Tensor]]:
        """For each sequence: its rows, the slots of all its positions, and which each row sees."""
        batch, contexts = self._batch, []
        blocks, size = self._indices(batch.blocks.tolist()), batch.block_size
        for sequence, first_block in enumerate(batch.block_starts):
            rows = batch.rows_of(sequence)
            keys = torch.arange(batch.positions[rows.stop - 1] + 1, device=self._device)
            slots = blocks[first_block + keys // size] * size + keys % size
            contexts.append((rows, slots, keys <= self._positions[rows, None]))
        return contexts

    def embed(self, table: Tensor, scale: float) -> Tensor:
        return table[self._indices(self._batch.tokens.tolist())].float() * scale

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        y = _multiply(x, weight, 0) * scale
        return y if residual is None else residual + y

    def grouped_linear(self, x: Tensor, weights: Matrices, choices: Tensor) -> Tensor:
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

    def rotate(self, x: Tensor, angles: Tensor) -> None:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        a, b = x.chunk(2, dim=-1)
        x.copy_(torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1))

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

    def route(self, logits: Tensor, chosen: int) -> Routing:
        best, choices = ranked(logits, chosen)
        return Routing(choices.int(), best.softmax(-1))

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor) -> Tensor:
        return residual + (x * weights[..., None]).sum(1) * scale

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._indices(self._batch.output_rows.tolist())]
