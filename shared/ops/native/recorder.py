"""Records a forward pass as native calls, so that a step costs one call from Python."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.encodings.int8 import Int8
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
    StateSpec,
    StreamRule,
)
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.native.code_layout import code_layout
from baton.shared.ops.native.collectives import RecordedCollectives
from baton.shared.ops.native.library import Library, Step
from baton.shared.ops.native.recording import Recording
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetWeights
from baton.shared.parallel.communicators import Communicators


def _kernel_for(cache: Tensor, name: str) -> str:
    return f"int8_{name}" if cache.dtype == torch.int8 else name


def top_keys(
    library: Library,
    batch: Batch,
    cache: Tensor,
    rate: int,
    picks: int,
    queries: IndexQueries,
    first_sequence: int,
) -> Tensor:
    """The native `TopKeys`, once its first five arguments are bound. It runs at once,
    unrecorded."""
    sequences, n = queries.limits.shape
    flat = queries.map(lambda part: part.flatten(0, 1))
    # Its size grows with every chunk of a prompt, which would leave the heap full of holes.
    scores = lazy_zeros(sequences * n, int(flat.limits.max()) or 1, dtype=torch.float32)
    positions = torch.empty(sequences * n, picks, dtype=torch.int32)
    calls, operands = library.new_calls(), (flat.q, flat.weights, flat.limits)
    calls.add(
        _kernel_for(cache, "index_scores"), *operands, first_sequence, n, picks, cache, rate, scores
    )
    calls.add("top_positions", scores, flat.limits, positions)
    calls.run(Step.of(batch))
    return positions.view(sequences, n, picks)


class Recorder(Ops):
    """`Ops` that compute nothing: each allocates its output and adds kernel calls to a
    recording."""

    comm: RecordedCollectives

    def __init__(
        self, recording: Recording, caches: Mapping[CacheSpec, Cache], communicators: Communicators
    ) -> None:
        self.comm = RecordedCollectives(recording, communicators)
        self._recording = recording
        self._add = recording.add
        self._new = recording.arena.new
        self._caches = caches

    def _storage(self, spec: CacheSpec) -> Tensor:
        storage = self._caches[spec].storage
        is_widened = storage.dtype == torch.int8 and not spec.holds_keys
        return storage.view(torch.bfloat16) if is_widened else storage

    def embed(self, table: Tensor | Matrices, scale: float) -> Tensor:
        if isinstance(table, Tensor):
            self._add("embed", table, scale, out := self._new(table.shape[1]))
            return out
        out, encoding = self._new(table.format.inputs), table.format.encoding
        if isinstance(encoding, Codes):
            self._add("embed_codes", *table.encoded, code_layout(encoding), scale, out)
        else:
            self._add("embed_floats", *table.encoded, scale, out)
        return out

    def hidden(self, width: int) -> Tensor:
        out = self._new(width)
        self._recording.add_python(lambda batch: [batch.hidden], [out])
        return out

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
    ) -> Tensor:
        out = self._new(*x.shape[1:])
        self._add("norm", x, weight, bias, epsilon, centered, out)
        return out

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        out = self._new(*first.shape[1:-1], first.shape[-1] + second.shape[-1])
        self._add("concat", first, second, out)
        return out

    def add(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
        self._add("add", x, y, factor, out := self._new(x.shape[1]))
        return out

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._add("soft_cap", x, cap)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        out = self._new(*gate.shape[1:], rows=len(gate))
        self._add("gate", gate, up, *activation, out)
        return out

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        self._add("sigmoid_gate", gate, x, out := self._new(*x.shape[1:]))
        return out

    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        out = self._new(*x.shape[1:-1], weight.format.outputs)
        return self._matmul(x, weight, (None, None), scale, residual, out)

    def grouped_linear(
        self, x: Tensor, weights: Matrices, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        out = self._new(choices.shape[1], weights.format.outputs, rows=len(choices))
        return self._matmul(x, weights, (choices, sources), 1.0, None, out)

    def _matmul(
        self,
        x: Tensor,
        weights: Matrices,
        grouping: tuple[Tensor | None, Tensor | None],
        scale: float,
        residual: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        form, (choices, sources) = weights.format, grouping
        assert x.shape[-1] == form.inputs
        if weights.order is not None:
            ordered = self._new(*out.shape[1:-1], form.inputs, rows=len(out))
            self._add("reorder", x, weights.order, choices, sources, ordered)
            x, sources = ordered, None
        operands = x, weights.bias, choices, sources, form.gated, *weights.activation
        tuning = self._recording.library.tuning
        streams = tuning.code_streams if isinstance(form.encoding, Codes) else tuning.streams
        rest = *operands, streams, scale, residual, out
        ways = tuning.shifted_sums, tuning.short_turns, tuning.non_temporal, tuning.shared_stretches
        match form.encoding:
            case Codes() as codes:
                layout = code_layout(codes)
                self._add("code_matmul", *weights.encoded, layout, tuning.non_temporal, *rest)
            case Int8(group, rotated):
                self._add("matmul", *weights.encoded, group, rotated, *ways, *rest)
            case _:
                self._add("matmul", *weights.encoded, None, form.inputs, False, *ways, *rest)
        return out

    def rotary_angles(self, frequencies: Tensor, scale: float, offset: int = 0) -> Tensor:
        out = self._new(2 * len(frequencies))
        self._add("rotary_angles", frequencies, scale, offset, out)
        return out

    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        self._add("rotate", x, angles, interleaved)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: CacheSpec,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, pages = self._new(*q.shape[1:]), self._storage(cache)
        if k is not None:
            self._add("kv_append", k, v, pages, cache.window)
        kernel, hint = _kernel_for(pages, "attention"), self._recording.library.tuning.non_temporal
        self._add(kernel, q, pages, cache.window, sinks, scale, hint, out)
        return out

    def store(self, x: Tensor, cache: CacheSpec) -> None:
        self._add("append_rows", x, cache.tail, self._storage(cache), cache.window, cache.rate)

    def pool_groups(self, cache: CacheSpec, biases: Tensor, width: int) -> Tensor:
        self._add("pool_groups", self._storage(cache), biases, out := self._new(width))
        return out

    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        library, storage = self._recording.library, self._storage(cache)

        def select(batch: Batch, q: Tensor, weights: Tensor) -> list[Tensor]:
            best = partial(top_keys, library, batch, storage, cache.rate, picks)
            return [batch.select_keys(best, q, weights, picks, cache.rate)]

        out = self._new(picks, dtype=torch.int32)
        self._recording.add_python(select, [out], q, weights)
        return out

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
        out = self._new(q.shape[1], width)
        near = (self._storage(recent), recent.window) if recent else (None, 0)
        far = (self._storage(cache), cache.rate) if cache else (None, 1)
        either = cache or recent
        assert either and either.parts[0] == width
        kernel = _kernel_for(self._storage(either), "latent_attention")
        self._add(kernel, q, *near, *far, selection, sinks, scale, out)
        return out

    def stream_weights(
        self, logits: Tensor, scales: Tensor, biases: Tensor, rule: StreamRule
    ) -> Tensor:
        self._add("stream_weights", logits, scales, biases, *rule, out := self._new(len(biases)))
        return out

    def mix_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        self._add("mix_streams", streams, y, weights, out := self._new(*streams.shape[1:]))
        return out

    def delta_net(self, x: DeltaNetInputs, weights: DeltaNetWeights, state: StateSpec) -> Tensor:
        out = self._new(*x.v.shape[1:])
        self._add("delta_net", *x, *weights, state.of(self._caches), out)
        return out

    def route(
        self,
        logits: Tensor,
        rule: RoutingRule,
        bias: Tensor | None = None,
        gains: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> Routing:
        routing = Routing(self._new(rule.chosen, dtype=torch.int32), self._new(rule.chosen))
        self._add("route", logits, bias, gains, fixed, *rule[1:], *routing)
        return routing

    def count(self, choices: Tensor, loads: Tensor) -> None:
        self._add("count_choices", choices, loads)

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        out = self._new(x.shape[-1])
        self._add("combine", x, weights, scale, residual, out)
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        out = self._new(x.shape[1])
        self._add("keep_outputs", x, out)
        self.comm.outputs_only = True
        return out
