"""Builds gated delta nets, from any of the orders in which checkpoints store their heads."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.delta_net import GatedDeltaNet
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.models import exact_math
from baton.shared.models.builder import LayerBuilder, check_aligned
from baton.shared.models.lazy_tensor import LazyTensor, gathered, rows_of, with_input_order
from baton.shared.models.precision import Use
from baton.shared.ops.interface import CacheSpec, StateSpec
from baton.shared.ops.recurrent import STRIP, DeltaNetShape, DeltaNetWeights

Runs = list[range]  # of a tensor's rows


class DeltaNetBuilder:
    """Builds the `count` recurrent layers of one model in order. They share a cache of states."""

    def __init__(self, builder: LayerBuilder, count: int) -> None:
        config, self._builder, self._weights = builder.config, builder, builder.weights
        self._heads = heads = config.integer("linear_num_key_heads")
        ratio, unshared = divmod(config.integer("linear_num_value_heads"), heads)
        if unshared:
            raise SetupError("config.json: linear_num_key_heads must divide the value heads.")
        self._shape = DeltaNetShape(
            check_aligned("linear_key_head_dim", config.integer("linear_key_head_dim")),
            check_aligned("linear_value_head_dim", config.integer("linear_value_head_dim"), STRIP),
            ratio,
            config.integer("linear_conv_kernel_dim", minimum=2),
        )
        self._own = builder.tp_group.shard(heads)
        self._is_gguf = builder.weights.checkpoint.index.is_gguf
        self._is_next = config.text("model_type") == "qwen3_next"
        # Such files have every key head's first value head, then every second one, and so on.
        self._is_tiled = self._is_gguf and not self._is_next
        cache = CacheSpec(len(self._own), self._shape.state_size, shared_by_heads=True)
        self._states = (StateSpec(cache, layer, count) for layer in range(count))

    def build(self, prefix: str) -> GatedDeltaNet:
        weights, shape = self._weights, self._shape
        norm = weights.vector(f"{prefix}.norm.weight", shape.value_dim)
        return GatedDeltaNet(
            qkvz=weights.joined([[each] for each in self._qkvz(prefix)]),
            controls=weights.joined([[each] for each in self._controls(prefix)], use=Use.EXACT),
            weights=DeltaNetWeights(
                self._taps(f"{prefix}.conv1d.weight"),
                weights.floats(self._rates(prefix)),
                weights.floats(self._of_value_heads(f"{prefix}.dt_bias")),
            ),
            norm=Norm(norm, self._builder.epsilon),
            output=self._output(f"{prefix}.out_proj"),
            shape=shape,
            state=next(self._states),
        )

    def _qkvz(self, prefix: str) -> list[LazyTensor]:
        shape, checkpoint = self._shape, self._weights.checkpoint
        if self._is_next and f"{prefix}.in_proj_qkv.weight" not in checkpoint:
            widths = [shape.key_dim, shape.key_dim, shape.columns, shape.columns]
            return [self._projection(f"{prefix}.in_proj_qkvz", sum(widths), self._apart(widths))]
        gates = self._values(self._own, shape.value_dim)
        return [
            self._projection(f"{prefix}.in_proj_qkv", shape.channels, self._channels(self._own)),
            self._projection(f"{prefix}.in_proj_z", shape.columns, gates),
        ]

    def _controls(self, prefix: str) -> list[LazyTensor]:
        ratio = self._shape.ratio
        if self._is_next:
            return [self._projection(f"{prefix}.in_proj_ba", 2 * ratio, self._apart([ratio] * 2))]
        own = self._values(self._own, 1)
        return [self._projection(f"{prefix}.in_proj_{x}", ratio, own) for x in "ba"]

    def _projection(self, name: str, per_head: int, runs: Runs) -> LazyTensor:
        whole = self._weights.projection(name, self._heads * per_head, self._builder.hidden)
        return gathered(whole, runs)

    def _output(self, name: str) -> SplitLinear:
        shape, hidden, group = self._shape, self._builder.hidden, self._builder.tp_group
        whole = self._weights.projection(name, hidden, self._heads * shape.columns)
        if self._is_tiled:
            columns = self._values(range(self._heads), shape.value_dim)
            whole = with_input_order(whole, _indices(columns).argsort())
        shard = self._weights.matrices([rows_of(whole, group.shard(hidden))])
        return SplitLinear(shard, group, hidden)

    def _taps(self, name: str) -> Tensor:
        shape, own = self._shape, self._own
        stored_shape = self._heads * shape.channels, *(1,) * (not self._is_gguf), shape.taps
        stored = self._weights.checkpoint.tensor(name, *stored_shape)

        def read() -> Tensor:
            rows = torch.stack([_indices(self._channels(range(head, head + 1))) for head in own])
            return stored.read().flatten(1)[rows].mT.contiguous()

        shape_here = len(own), shape.taps, shape.channels
        return self._weights.floats(LazyTensor(stored.name, shape_here, read))

    def _rates(self, prefix: str) -> LazyTensor:
        if self._is_gguf:
            return self._of_value_heads(f"{prefix}.rates")
        logs = self._of_value_heads(f"{prefix}.A_log")
        return replace(logs, read=lambda: -logs.read().double().clone().apply_(exact_math.exp))

    def _of_value_heads(self, name: str) -> LazyTensor:
        stored = self._weights.checkpoint.tensor(name, self._heads * self._shape.ratio)
        own = _indices(self._values(self._own, 1))
        return LazyTensor(stored.name, (len(own),), lambda: stored.read()[own])

    def _channels(self, heads: range) -> Runs:
        """Finds some heads in a tensor that has all queries, then all keys, then all values."""
        dim, keys = self._shape.key_dim, self._heads * self._shape.key_dim
        both = [range(first + heads.start * dim, first + heads.stop * dim) for first in (0, keys)]
        return both + self._values(heads, self._shape.value_dim, first=2 * keys)

    def _values(self, heads: range, width: int, first: int = 0) -> Runs:
        """Finds some key heads' value heads, each of which has `width` rows."""
        ratio = self._shape.ratio
        if not self._is_tiled:
            return [range(first + heads.start * ratio * width, first + heads.stop * ratio * width)]
        starts = (first + (n * self._heads + head) * width for head in heads for n in range(ratio))
        return [range(start, start + width) for start in starts]

    def _apart(self, widths: list[int]) -> Runs:
        """Finds this rank's share of each part, in a tensor that keeps a head's parts together."""
        return [
            range(start := head * sum(widths) + sum(widths[:part]), start + width)
            for part, width in enumerate(widths)
            for head in self._own
        ]


def _indices(runs: Runs) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs])
