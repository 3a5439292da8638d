"""Each operation as launches of kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.interface import (
    SILU,
    Activation,
    Cache,
    CacheSpec,
    Matrices,
    Ops,
    Routing,
    RoutingRule,
    StateSpec,
    StreamRule,
)
from baton.shared.ops.pytorch.collectives import TorchCollectives
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetWeights
from baton.shared.ops.triton.attention import Attention, Sight
from baton.shared.ops.triton.delta_net import delta_net
from baton.shared.ops.triton.kernels import codes, routing, rowwise
from baton.shared.ops.triton.kernels.streams import mix_streams, stream_weights
from baton.shared.ops.triton.launch import Launcher, Result, ceil_div, cover, view
from baton.shared.ops.triton.packing import code_layout
from baton.shared.ops.triton.products import Products, function_of
from baton.shared.ops.triton.step import Step


class TritonOps(Ops):
    """`Ops` for one step. They never read the device's memory, and compute only through `launch`,
    so a pass can be captured. `constants` lasts from step to step."""

    comm: TorchCollectives

    def __init__(
        self,
        launch: Launcher,
        step: Step,
        caches: Mapping[CacheSpec, Cache],
        hidden: Tensor | None,
        constants: dict[Tensor, Tensor],
        comm: TorchCollectives,
        rank_output_rows: Sequence[int],
    ) -> None:
        self.comm = comm
        self.keeps_outputs = False
        self._launch, self._new, self._tiled = launch, launch.new, launch.tiled
        self._step, self._sections, self._caches = step, step.sections, caches
        self._hidden, self._constants = hidden, constants
        self._rank_output_rows = rank_output_rows
        self._products, self._attention = Products(launch), Attention(launch, step, caches)

    def _placed(self, constant: Tensor) -> Tensor:
        """Returns the device's copy of a small tensor that a model has computed on the CPU."""
        if constant not in self._constants:
            self._constants[constant] = constant.to(self._launch.device)
        return self._constants[constant]

    def _taken(self, x: Tensor, sources: Tensor, rows: int, scale: float = 1.0) -> Tensor:
        out = self._new(rows, x.shape[1])
        self._tiled(rowwise.take_rows, out, view(x), sources, view(out), SCALE=float(scale))
        return out

    def embed(self, table: Tensor | Matrices, scale: float) -> Tensor:
        tokens, rows = self._sections.tokens, self._step.extent.rows
        if isinstance(table, Tensor):
            return self._taken(table, tokens, rows, scale)
        data, width, encoding = table.encoded[0][0], table.format.inputs, table.format.encoding
        if not isinstance(encoding, Codes):
            return self._taken(data, tokens, rows, scale)
        self._launch(
            codes.embed_codes,
            (ceil_div(rows, 32), width // encoding.group),
            *(view(data), tokens, view(out := self._new(rows, width)), rows),
            CODES=code_layout(encoding, width),
            FACTOR=float(scale),
            R=32,
        )
        return out

    def hidden(self, width: int) -> Tensor:
        assert self._hidden is not None
        return self._hidden

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
    ) -> Tensor:
        operands = view(x), weight, bias, view(out := self._new(*x.shape))
        self._tiled(
            rowwise.norm, out, *operands, rounds=True, EPSILON=float(epsilon), CENTERED=centered
        )
        return out

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        out = self._new(*first.shape[:-1], first.shape[-1] + second.shape[-1])
        self._tiled(rowwise.concat, out, view(first), view(second), view(out), CUT=first.shape[-1])
        return out

    def add(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
        factor = None if factor is None else self._placed(factor)
        self._tiled(rowwise.add, x, view(x), view(y), factor, view(out := self._new(*x.shape)))
        return out

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch.flush()
        self._tiled(rowwise.soft_cap, x, view(x), CAP=float(cap))

    def gate(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        out = self._new(*gate.shape)
        self._tiled(rowwise.gate, out, view(gate), view(up), view(out), F=function_of(activation))
        return out

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        operands = view(gate), view(x), view(out := self._new(*x.shape))
        self._tiled(rowwise.sigmoid_gate, x, *operands, STEP=int(gate.shape[-1] > 1))
        return out

    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        out = self._new(*x.shape[:-1], weight.format.outputs)
        return self._products.multiply(x, weight, out, scale=scale, residual=residual)

    def grouped_linear(
        self, x: Tensor, weights: Matrices, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        """A choice may be -1, and its output is then left unwritten."""
        assert choices.is_contiguous() and (sources is None or sources.is_contiguous())
        out = self._new(*choices.shape, weights.format.outputs)
        return self._products.multiply(x, weights, out, choices, sources)

    def rotary_angles(self, frequencies: Tensor, scale: float, offset: int = 0) -> Tensor:
        out = self._new(self._step.extent.rows, 2 * len(frequencies))
        operands = self._sections.positions, self._placed(frequencies), view(out)
        cosines = out[:, : len(frequencies)]
        self._tiled(rowwise.rotary_angles, cosines, *operands, SCALE=float(scale), OFFSET=offset)
        return out

    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        pairs = x[..., : x.shape[-1] // 2]
        operands = {"angles": view(angles), "PAIRS": pairs.shape[-1]}
        if not interleaved and self._launch.add_to_last(rowwise.norm, x, **operands):
            return
        self._launch.flush()
        self._tiled(rowwise.rotate, pairs, view(x), view(angles), INTERLEAVED=interleaved)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: CacheSpec,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if k is not None:
            self._attention.store(cache, k, v)
        sight = Sight(latent=False, window=cache.window)
        return self._attention.attend(q, q.shape[2], scale, sight, cache, cache, None, sinks)

    def store(self, x: Tensor, cache: CacheSpec) -> None:
        cut = x.shape[1] - cache.tail
        self._attention.store(cache, x[:, :cut], x[:, cut:] if cache.tail else None)

    def pool_groups(self, cache: CacheSpec, biases: Tensor, width: int) -> Tensor:
        return self._attention.pool_groups(cache, biases, width)

    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        return self._attention.select_keys(q, weights, cache, picks)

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
        near, far = recent or cache, cache or recent
        assert near and far and far.parts[0] == width
        picks = 0 if selection is None else selection.shape[1]
        sight = Sight(True, recent.window if recent else 0, cache.rate if cache else 0, picks)
        return self._attention.attend(q, width, scale, sight, near, far, selection, sinks)

    def stream_weights(
        self, logits: Tensor, scales: Tensor, biases: Tensor, rule: StreamRule
    ) -> Tensor:
        self._launch(
            stream_weights,
            (ceil_div(len(logits), 32),),
            *(view(logits), scales, biases, view(out := self._new(*logits.shape)), len(logits)),
            N=rule.streams,
            ROUNDS=rule.rounds,
            EPSILON=float(rule.epsilon),
            MIXES=len(biases) > rule.streams,
            R=32,
            SIDE=cover(rule.streams),
        )
        return out

    def mix_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        out = self._new(*streams.shape)
        self._tiled(mix_streams, out, *map(view, (streams, y, weights, out)))
        return out

    def delta_net(self, x: DeltaNetInputs, weights: DeltaNetWeights, state: StateSpec) -> Tensor:
        return delta_net(self._launch, self._step, x, weights, state.of(self._caches))

    def route(
        self,
        logits: Tensor,
        rule: RoutingRule,
        bias: Tensor | None = None,
        gains: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> Routing:
        rows, experts = logits.shape
        out = Routing(self._new(rows, rule.chosen, dtype=torch.int32), self._new(rows, rule.chosen))
        together = max(1, 128 // (columns := cover(experts, 64)))
        self._launch(
            routing.route,
            (ceil_div(rows, together),),
            *(view(logits), bias, gains, view(fixed), *out, rows),
            EXPERTS=experts,
            RULE=(*rule[:2], int(rule.scoring), float(rule.scale), *rule[4:]),
            R=together,
            C=columns,
            PLACES=cover(rule.chosen),
            num_warps=1,  # One warp needs no barriers for its many reductions.
            result=Result(out.choices),
        )
        return out

    def count(self, choices: Tensor, loads: Tensor) -> None:
        real = self._sections.real_outputs if self.keeps_outputs else self._sections.real_rows
        real_rows = real if self._step.extent.padded else None
        if self._launch.add_to_last(routing.route, choices, loads=loads, real_rows=real_rows):
            return
        operands = choices, real_rows, loads, choices.numel()
        grid = (ceil_div(choices.numel(), 512),)
        self._launch(routing.count_choices, grid, *operands, CHOSEN=choices.shape[1], C=512)

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        out = self._new(len(x), x.shape[2])
        operands = map(view, (x, weights, residual, out))
        self._tiled(rowwise.combine, out, *operands, CHOSEN=x.shape[1], SCALE=float(scale))
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        self.comm.rank_rows, self.keeps_outputs = self._rank_output_rows, True
        return self._taken(x, self._sections.output_rows, self._step.extent.outputs)
