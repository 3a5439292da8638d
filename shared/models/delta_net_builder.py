"""Builds gated delta nets."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.delta_net import GatedDeltaNet
from baton.shared.layers.linear import JoinedLinear
from baton.shared.layers.norm import Norm
from baton.shared.models.builder import LayerBuilder, check_aligned
from baton.shared.models.lazy_tensor import LazyTensor, rows_of
from baton.shared.models.precision import Use
from baton.shared.ops.interface import CacheSpec, StateSpec
from baton.shared.ops.recurrent import STRIP, DeltaNetShape, DeltaNetWeights


class DeltaNetBuilder:
    """Builds the `count` recurrent layers of one model in order. They share a cache of states."""

    def __init__(self, builder: LayerBuilder, count: int, by_head: bool) -> None:
        """`by_head` is as in `GatedDeltaNet`."""
        config, self._builder, self._by_head = builder.config, builder, by_head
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
        cache = CacheSpec(len(self._own), self._shape.state_size, shared_by_heads=True)
        self._states = (StateSpec(cache, layer, count) for layer in range(count))

    def build(self, prefix: str) -> GatedDeltaNet:
        builder, shape = self._builder, self._shape
        weights, columns = builder.weights, shape.columns
        qkv, ratio = [shape.key_dim, shape.key_dim, columns], [shape.ratio]
        if self._by_head:
            qkvz, controls = {"qkvz": [shape.channels + columns]}, {"ba": [2 * shape.ratio]}
        else:
            qkvz, controls = {"qkv": qkv, "z": [columns]}, {"b": ratio, "a": ratio}
        return GatedDeltaNet(
            qkvz=self._projections(prefix, qkvz, Use.OTHER),
            controls=self._projections(prefix, controls, Use.EXACT),
            by_head=self._by_head,
            weights=DeltaNetWeights(
                self._taps(f"{prefix}.conv1d.weight", qkv),
                self._of_value_heads(f"{prefix}.A_log", as_rate=True),
                self._of_value_heads(f"{prefix}.dt_bias"),
            ),
            norm=Norm(weights.vector(f"{prefix}.norm.weight", shape.value_dim), builder.epsilon),
            output=weights.split_linear(
                f"{prefix}.out_proj", builder.hidden, self._heads * columns
            ),
            shape=shape,
            state=next(self._states),
        )

    def _projections(self, prefix: str, widths: dict[str, list[int]], use: Use) -> JoinedLinear:
        """`widths` has, for each matrix, what one key head takes of each of its parts."""
        builder, parts = self._builder, []
        for name, each in widths.items():
            outputs, first = self._heads * sum(each), 0
            whole = builder.weights.projection(f"{prefix}.in_proj_{name}", outputs, builder.hidden)
            for width in each:
                own = range(first + self._own.start * width, first + self._own.stop * width)
                parts.append([replace(rows_of(whole, own), name=f"{whole.name}[{first}:]")])
                first += self._heads * width
        return builder.weights.joined(parts, use=use)

    def _taps(self, name: str, widths: list[int]) -> Tensor:
        heads, own, shape, weights = self._heads, self._own, self._shape, self._builder.weights
        stored = weights.checkpoint.tensor(name, heads * shape.channels, 1, shape.taps)

        def read() -> Tensor:
            parts = stored.read()[:, 0].split([heads * width for width in widths])
            by_head = torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1)
            return by_head[own.start : own.stop].mT.contiguous()

        return weights.floats(LazyTensor(stored.name, (len(own), shape.taps, shape.channels), read))

    def _of_value_heads(self, name: str, as_rate: bool = False) -> Tensor:
        weights, ratio = self._builder.weights, self._shape.ratio
        own = rows_of(weights.checkpoint.tensor(name, self._heads * ratio), self._own, ratio)
        return weights.floats(
            replace(own, read=lambda: -own.read().double().exp()) if as_rate else own
        )
