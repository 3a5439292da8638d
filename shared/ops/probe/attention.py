"""The probe's cases for the operations that use a KV cache."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch, WindowBlocks, slots_of
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.indexing import Indexers, IndexQueries, TopKeys
from baton.shared.ops.interface import SCALE_BYTES, Cache, CacheSpec, MatrixFormat, Ops
from baton.shared.ops.probe.matrices import random_matrices
from baton.shared.ops.probe.trial import Case, Trial

# The positions of each sequence's new tokens.
_LONE_ROW = (range(599, 600),)  # It sees three spans.
_MANY_ROWS = range(515, 516), range(251, 260), range(4)  # The second crosses the end of a span.
_TWO_ROWS = (range(255, 257),)
_SCALE = 2.7  # makes some keys weigh far more than others


def _by_sequence(
    top_keys: TopKeys, queries: IndexQueries, lengths: Sequence[int], first_sequence: int
) -> Tensor:
    """The simplest `Indexer`."""
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    each = (queries.rows(slice(*rows)).map(lambda part: part[None]) for rows in ends)
    return torch.cat([top_keys(own, number)[0] for number, own in enumerate(each, first_sequence)])


class _Scene:
    """A batch, and caches that already hold its sequences' earlier tokens in shuffled blocks."""

    def __init__(
        self, trial: Trial, dtype: torch.dtype, sequences: Sequence[range], block_size: int = 16
    ) -> None:
        self.trial, self._dtype = trial, dtype
        self._batch = Batch(block_size, indexers=Indexers(_by_sequence, _by_sequence))
        self._caches: dict[CacheSpec, Cache] = {}
        counts = [math.ceil(each.stop / block_size) for each in sequences]
        self._slots = sum(counts) * block_size
        free = iter(trial.shuffled(sum(counts)).tolist())
        self._tables = [list(itertools.islice(free, count)) for count in counts]
        for new, blocks in zip(sequences, self._tables, strict=True):
            self._batch.add([0] * len(new), new.start, blocks, 0, window=WindowBlocks(0, blocks))
        self._sequences = sequences

    def floats(self, *shape: int) -> Tensor:
        """Returns an input with that shape for each row."""
        return self.trial.floats(len(self._batch.tokens), *shape)

    def filled(self, spec: CacheSpec) -> CacheSpec:
        cache = self._caches[spec] = self.trial.backend.new_cache(spec, self._slots, self._dtype)
        rows = self._rows(spec).view(self._slots, spec.heads, -1)
        cache.write(torch.arange(self._slots, dtype=torch.int32), rows)
        return spec

    def _rows(self, spec: CacheSpec) -> Tensor:
        trial, count, width = self.trial, self._slots // spec.rate * spec.heads, sum(spec.parts)
        if self._dtype != torch.int8:
            return trial.cpu_floats(count, width).to(self._dtype)
        if not spec.holds_keys:
            return trial.cpu_floats(count, width).bfloat16().view(torch.int8)
        scales = (trial.cpu_floats(count, 2, size=2**-4).abs() + 2**-7).bfloat16()
        values = trial.integers(-127, 128, count, width).to(torch.int8)
        return torch.cat((values, scales.view(torch.int8)), 1)

    def run(self, forward: Callable[[Ops], Tensor]) -> Tensor:
        return self.trial.run(forward, self._batch, self._caches)

    def selection(self, picks: int, rate: int) -> Tensor:
        """Returns some of the keys that each row sees, as `Ops.select_keys` would."""
        chosen = torch.full((len(self._batch.tokens), picks), -1, dtype=torch.int32)
        for row, position in zip(chosen, self._batch.positions, strict=True):
            if seen := (position + 1) // rate:
                row[:seen] = self.trial.shuffled(seen)[:picks].sort().values
        return self.trial.placed(chosen)

    def ends_group(self, rate: int) -> Tensor:
        return (torch.tensor(self._batch.positions) + 1) % rate == 0

    def stored(self, spec: CacheSpec) -> Tensor:
        """Returns the new tokens' rows, or those of the groups that they end."""
        slots = [
            slot
            for new, blocks in zip(self._sequences, self._tables, strict=True)
            for end in range(new.start + 1, new.stop + 1)
            if end % spec.rate == 0
            for slot in slots_of(blocks, self._batch.block_size, end - spec.rate, end)
        ]
        assert SCALE_BYTES % spec.rate == 0  # Otherwise a row would end in padding.
        width = spec.stored_width(self._dtype)
        rows = torch.empty(len(slots), spec.heads, width, dtype=self._dtype)
        self._caches[spec].read(torch.tensor(slots, dtype=torch.int32), rows)
        return rows


def _grouped(scene: _Scene, heads: int, kv_heads: int, dim: int, window: int = 0) -> list[Tensor]:
    spec = scene.filled(CacheSpec(kv_heads, 2 * dim, window=window))
    q, k, v = (scene.floats(count, dim) for count in (heads, kv_heads, kv_heads))
    sinks = scene.trial.floats(heads, size=8) if window else None
    out = scene.run(lambda ops: ops.attention(q, k, v, spec, _SCALE, sinks))
    return [out, scene.stored(spec)]


def _layer(scene: _Scene) -> list[Tensor]:
    """A back end may fuse these operations."""
    spec, trial = scene.filled(CacheSpec(1, 128)), scene.trial
    x, weight, angles = scene.floats(2, 64), trial.floats(64), scene.floats(32)
    output = random_matrices(trial, MatrixFormat(48, 128, Int8.rotating(64)))

    def forward(ops: Ops) -> Tensor:
        q = ops.norm(x, weight, None, 1e-6, False)
        ops.rotate(q[..., :32], angles)
        return ops.linear(ops.attention(q, None, None, spec, _SCALE).flatten(1), output)

    return [scene.run(forward)]


def _latent(scene: _Scene) -> list[Tensor]:
    spec = scene.filled(CacheSpec(1, 128 + 32, shared_by_heads=True, tail=32))
    q, key = scene.floats(7, spec.width), scene.floats(spec.width)

    def forward(ops: Ops) -> Tensor:
        ops.store(key, spec)
        return ops.latent_attention(q, spec, 128, _SCALE, None)

    return [scene.run(forward), scene.stored(spec)]


def _indexer(scene: _Scene, rate: int = 1) -> list[Tensor]:
    spec = scene.filled(CacheSpec(1, 64 // rate, shared_by_heads=True, rate=rate))
    q, weights, key = scene.floats(9, 64), scene.floats(9), scene.floats(64)

    def forward(ops: Ops) -> Tensor:
        ops.store(key, spec)
        return ops.select_keys(q, weights, spec, 16)

    return [scene.run(forward), scene.stored(spec)]


def _compressed(scene: _Scene, picks: int = 0) -> list[Tensor]:
    """A window, sinks, and one key for each two tokens, of which a row may see only some."""
    recent = scene.filled(CacheSpec(1, 64, shared_by_heads=True, window=40))
    far = scene.filled(CacheSpec(1, 32, shared_by_heads=True, rate=2))
    q, near_key, far_key = scene.floats(4, 64), scene.floats(64), scene.floats(64)
    sinks = scene.trial.floats(4, size=8)
    selection = scene.selection(picks, far.rate) if picks else None

    def forward(ops: Ops) -> Tensor:
        ops.store(near_key, recent)
        ops.store(far_key, far)
        return ops.latent_attention(q, far, 64, _SCALE, selection, recent, sinks)

    return [scene.run(forward), scene.stored(recent), scene.stored(far)]


def _pooling(scene: _Scene, shares: int) -> list[Tensor]:
    rate, values = 4, shares * 32
    spec = scene.filled(CacheSpec(1, 2 * values, True, window=shares * rate, holds_keys=False))
    x, biases = scene.floats(spec.width), scene.trial.floats(rate, values, size=4)

    def forward(ops: Ops) -> Tensor:
        ops.store(x, spec)
        return ops.pool_groups(spec, biases, 32)

    return [scene.run(forward)[scene.ends_group(rate)], scene.stored(spec)]


def _cases(
    name: str,
    compute: Callable[[_Scene], list[Tensor]],
    sequences: Sequence[range] = _MANY_ROWS,
    block_size: int = 16,
    short: bool = False,
) -> list[Case]:
    def run(dtype: torch.dtype, trial: Trial) -> list[Tensor]:
        return compute(_Scene(trial, dtype, sequences, block_size))

    return [
        Case(f"int8 cache: {name}", partial(run, torch.int8), short=short),
        Case(f"bf16 cache: {name}", partial(run, torch.bfloat16), exact=False),
        Case(f"fp32 cache: {name}", partial(run, torch.float32), exact=False),
    ]


CASES = [
    *_cases("a lone row", lambda scene: _grouped(scene, 8, 1, 128), _LONE_ROW, short=True),
    *_cases("grouped heads", lambda scene: _grouped(scene, 6, 2, 64), short=True),
    *_cases("a window and sinks", lambda scene: _grouped(scene, 2, 2, 48, 100), block_size=24),
    *_cases("wide heads", lambda scene: _grouped(scene, 2, 1, 256), _LONE_ROW, short=True),
    # With so many heads, a GPU's programs merge their own spans, as they do for a long prompt.
    *_cases("many heads", lambda scene: _grouped(scene, 128, 128, 16, 2), _TWO_ROWS, short=True),
    _cases("a layer", _layer, _LONE_ROW, short=True)[0],
    *_cases("a lone row's latents", _latent, _LONE_ROW),
    *_cases("latents", _latent, short=True),
    *_cases("compressed keys", _compressed),
    *_cases("selected keys", partial(_compressed, picks=240)),
    *_cases("the indexer", _indexer, short=True),
    *_cases("the indexer of groups", partial(_indexer, rate=4)),
    *_cases("pooling", partial(_pooling, shares=1)),
    *_cases("overlapped pooling", partial(_pooling, shares=2)),
]
