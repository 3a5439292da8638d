"""The probe's cases for the operations that have neither a matrix nor a KV cache."""

import math
from functools import partial

import torch
from torch import Tensor

from baton.shared.ops.batch import NO_STATE, Batch, StateSegment
from baton.shared.ops.interface import (
    GELU,
    SILU,
    Activation,
    CacheSpec,
    Draw,
    Ops,
    Routing,
    RoutingRule,
    Scoring,
    StateSpec,
    StreamRule,
)
from baton.shared.ops.probe.trial import Case, Trial, one_sequence
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetShape, DeltaNetWeights

_ROWS = 5
_WIDTH = 208  # no multiple of the 64 accumulators of a sum
_VOCABULARY = 3001


def _embedding(dtype: torch.dtype, trial: Trial) -> list[Tensor]:
    table = trial.floats(9, _WIDTH).to(dtype)
    return [trial.run(lambda ops: ops.embed(table, 1.7), one_sequence([8, 0, 3]))]


def _rms_norm(trial: Trial) -> list[Tensor]:
    x, weight = trial.floats(_ROWS, 1040), trial.floats(1040)
    return [trial.run(lambda ops: ops.norm(x, weight, None, 1e-6, False), _ROWS)]


def _layer_norm(trial: Trial) -> list[Tensor]:
    x, weight, bias = trial.floats(_ROWS, 3, 48), trial.floats(48), trial.floats(48)
    return [trial.run(lambda ops: ops.norm(x, weight, bias, 1e-5, True), _ROWS)]


def _copies(trial: Trial) -> list[Tensor]:
    batch, second = Batch(_ROWS, hidden=trial.floats(_ROWS, 48)), trial.floats(_ROWS, 16)
    batch.add([0] * _ROWS, 0, [0], 2, scored=range(1))
    return [trial.run(lambda ops: ops.keep_outputs(ops.concat(ops.hidden(48), second)), batch)]


def _capped_sum(trial: Trial) -> list[Tensor]:
    x, y, factor = trial.floats(_ROWS, _WIDTH), trial.floats(_ROWS, _WIDTH), trial.floats(1) + 40

    def forward(ops: Ops) -> Tensor:
        ops.soft_cap(out := ops.add(ops.add(x, y), y, factor), 30.0)
        return out

    return [trial.run(forward, _ROWS)]


def _gate(activation: Activation, trial: Trial) -> list[Tensor]:
    gate, up = trial.floats(_ROWS, _WIDTH, size=8), trial.floats(_ROWS, _WIDTH, size=8)
    gate[0] *= 16  # past both ends of the exponential's range
    return [trial.run(lambda ops: ops.gate(gate, up, activation), _ROWS)]


def _sigmoid_gate(width: int, trial: Trial) -> list[Tensor]:
    gate, x = trial.floats(_ROWS, width, size=8), trial.floats(_ROWS, _WIDTH)
    return [trial.run(lambda ops: ops.sigmoid_gate(gate, x), _ROWS)]


def _rope(interleaved: bool, trial: Trial) -> list[Tensor]:
    frequencies = trial.floats(24).abs()
    first, second = trial.floats(_ROWS, 3, 16), trial.floats(_ROWS, 3, 48)
    batch = one_sequence([0] * _ROWS, start=100_000 if interleaved else 0)

    def angles(ops: Ops) -> Tensor:
        return ops.rotary_angles(frequencies, 1.1, -3 * interleaved)

    def forward(ops: Ops) -> Tensor:
        x = ops.concat(first, second)
        ops.rotate(x[..., 16:], angles(ops), interleaved)
        return x

    return [trial.run(angles, batch), trial.run(forward, batch)]


def _routing(rule: RoutingRule, trial: Trial, extras: bool = False) -> list[Tensor]:
    experts = 72
    logits = trial.floats(_ROWS, experts, size=6)
    logits[0] = logits[0].round()  # for ties
    bias = None if rule.scoring == Scoring.SOFTMAX else trial.floats(experts, size=0.1)
    gains = trial.floats(experts) if extras else None
    fixed = trial.placed(trial.integers(0, experts, _ROWS, rule.chosen).float()) if extras else None

    def route(ops: Ops) -> Routing:
        return ops.route(logits, rule, bias, gains, fixed)

    return [trial.run(forward, _ROWS) for forward in (lambda o: route(o)[0], lambda o: route(o)[1])]


def _combination(trial: Trial) -> list[Tensor]:
    x, weights = trial.floats(_ROWS, 6, _WIDTH), trial.floats(_ROWS, 6)
    residual, choices = trial.floats(_ROWS, _WIDTH), trial.placed(trial.integers(0, 9, _ROWS, 6))
    loads = trial.placed(trial.integers(0, 100, 9))

    def forward(ops: Ops) -> Tensor:
        ops.count(choices, loads)
        return ops.combine(x, weights, 0.7, residual)

    alone = trial.run(lambda ops: ops.combine(x, weights, 0.3, None), _ROWS)
    return [alone, trial.run(forward, _ROWS), loads]


def _streams(trial: Trial) -> list[Tensor]:
    rule, scales = StreamRule(4, 20, 1e-6), trial.floats(3, size=2)
    logits, biases = trial.floats(_ROWS, 24, size=4), trial.floats(24)
    streams, y = trial.floats(_ROWS, 4, 48), trial.floats(_ROWS, 48)

    def weights(ops: Ops, count: int = 24) -> Tensor:
        return ops.stream_weights(logits[:, :count], scales, biases[:count], rule)

    mixed = trial.run(lambda ops: ops.mix_streams(streams, y, weights(ops)), _ROWS)
    return [trial.run(weights, _ROWS), trial.run(partial(weights, count=4), _ROWS), mixed]


def _delta_net(trial: Trial) -> list[Tensor]:
    """One sequence goes on in place, and another begins and leaves two states."""
    shape, heads, rows = DeltaNetShape(key_dim=32, value_dim=64, ratio=2, taps=4), 2, 8
    spec = CacheSpec(heads, shape.state_size, shared_by_heads=True)
    cache, slots = trial.backend.new_cache(spec, 3, torch.float32), torch.arange(3).int()
    cache.write(slots, states := trial.cpu_floats(3, heads, shape.state_size))
    batch = Batch(64)
    batch.add([0], 40, [0], 1, segments=[StateSegment(41, 1, 1)])
    batch.add([0] * 7, 0, [1], 1, segments=[StateSegment(4, NO_STATE, 2), StateSegment(7, 2, 0)])
    widths = shape.key_dim, shape.key_dim, shape.columns, shape.ratio, shape.ratio
    x = DeltaNetInputs(*(trial.floats(rows, heads, width, size=4) for width in widths))
    taps, values = trial.floats(heads, shape.taps, shape.channels), heads * shape.ratio
    weights = DeltaNetWeights(taps, -trial.floats(values).abs(), trial.floats(values))
    state = StateSpec(spec, 0, 1)
    out = trial.run(lambda ops: ops.delta_net(x, weights, state), batch, {spec: cache})
    cache.read(slots, states)
    return [out, states]


def _logits(trial: Trial, rows: int) -> Tensor:
    logits = trial.floats(rows, _VOCABULARY, size=8)
    logits[::3] = (logits[::3] * 4).round() / 4  # for ties
    logits[:, ::7] = -math.inf
    return logits


def _sampling(trial: Trial) -> list[Tensor]:
    cuts = (0, 1, 0), (50, 1, 0), (0, 0.9, 0), (0, 1, 0.01), (50, 0.8, 0.02)
    draws = [Draw(0, 0, 1, 0, 0)]
    draws += [Draw(heat, k, p, least, 0) for heat in (0.3, 1, 1.5) for k, p, least in cuts]
    uniforms = trial.integers(0, 1 << 30, len(draws)).tolist()
    draws = [each._replace(uniform=n / (1 << 30)) for each, n in zip(draws, uniforms, strict=True)]
    return [torch.tensor(trial.backend.sample(_logits(trial, len(draws)), draws))]


def _logprobs(trial: Trial) -> list[Tensor]:
    pairs = [pair for row in _logits(trial, 3) for pair in trial.backend.logprobs(row, 9, 5)]
    return [torch.tensor(each) for each in zip(*pairs, strict=True)]


_GROUPED = RoutingRule(6, True, Scoring.SIGMOID, 2.5, groups=8, kept_groups=3, group_ranked_by=2)
_SOFTPLUS = RoutingRule(6, True, Scoring.SQRT_SOFTPLUS, 1.5)
CASES = [
    Case("a table of fp32", partial(_embedding, torch.float32)),
    Case("a table of bf16", partial(_embedding, torch.bfloat16)),
    Case("RMSNorm", _rms_norm, short=True),
    Case("LayerNorm", _layer_norm),
    Case("copies", _copies),
    Case("a capped sum", _capped_sum),
    Case("SiLU", partial(_gate, SILU), short=True),
    Case("GELU", partial(_gate, GELU)),
    Case("a limited gate", partial(_gate, Activation(1.702, 0, 7, 1))),
    Case("a sigmoid gate", partial(_sigmoid_gate, _WIDTH)),
    Case("one sigmoid gate for a row", partial(_sigmoid_gate, 1)),
    Case("RoPE", partial(_rope, False), short=True),
    Case("interleaved RoPE", partial(_rope, True)),
    Case("routing", partial(_routing, RoutingRule(8)), short=True),
    Case("unnormalised routing", partial(_routing, RoutingRule(2, normalized=False))),
    Case("routing in groups", partial(_routing, _GROUPED)),
    Case("routing by softplus", partial(_routing, _SOFTPLUS)),
    Case("fixed routing with gains", partial(_routing, _SOFTPLUS, extras=True)),
    Case("combining experts", _combination, short=True),
    Case("hyper-connections", _streams),
    Case("a delta net", _delta_net, short=True),
    Case("sampling", _sampling, short=True),
    Case("logprobs", _logprobs, short=True),
]
