"""Launches the gated delta net."""

from dataclasses import astuple

import numpy as np
from torch import Tensor

from baton.shared.ops.recurrent import STRIP, DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from baton.shared.ops.triton.kernels import delta_net as kernels
from baton.shared.ops.triton.launch import Launcher, ceil_div, cover, view
from baton.shared.ops.triton.step import Step

_ROWS, _CHANNELS = 16, 128  # of one program


def delta_net(
    launch: Launcher, step: Step, x: DeltaNetInputs, weights: DeltaNetWeights, states: Tensor
) -> Tensor:
    """`states` is [slots, key heads, state size]."""
    (rows, heads, dim), ratio, sections = x.k.shape, x.times.shape[2], step.sections
    shape = DeltaNetShape(dim, x.v.shape[2] // ratio, ratio, weights.taps.shape[1])
    mixed, query_length = launch.new(rows, heads, shape.channels), 1 / np.sqrt(np.float32(dim))
    for part, first, length in (x.q, 0, float(query_length)), (x.k, dim, 1.0), (x.v, 2 * dim, None):
        columns = cover(dim, 16) if length else _CHANNELS
        launch(
            kernels.convolve,
            (ceil_div(rows, _ROWS), heads, ceil_div(part.shape[2], columns)),
            *(view(part), view(weights.taps), view(states), sections.first_rows, sections.sources),
            *(view(mixed), rows),
            SHAPE=astuple(shape),
            FIRST=first,
            WIDTH=part.shape[2],
            LENGTH=length,
            R=_ROWS,
            C=columns,
            num_warps=8,
        )
    rates, items = launch.new(rows, heads, 2 * ratio), rows * heads * ratio
    operands = view(x.strengths), view(x.times), weights.rates, weights.time_biases, rates, items
    launch(kernels.controls, (ceil_div(items, 128),), *operands, HEADS=heads, RATIO=ratio, C=128)
    segments = view(states), sections.segments, sections.segment_starts
    launch(
        kernels.keep_history,
        (step.extent.sequences, heads, ceil_div(shape.channels, _CHANNELS)),
        *(*map(view, x[:3]), *segments),
        SHAPE=astuple(shape),
        T=cover(shape.taps - 1),
        C=_CHANNELS,
    )
    out = launch.new(*x.v.shape)
    launch(
        kernels.delta_rule,
        (step.extent.sequences, heads, shape.columns // STRIP),
        *(view(mixed), view(rates), *segments, view(out)),
        SHAPE=astuple(shape),
        C=cover(dim, 16),
        num_stages=1,
    )
    return out
