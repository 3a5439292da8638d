"""Launches the operations that use a KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.shared.ops.interface import Cache, CacheSpec
from baton.shared.ops.triton.cache import TritonCache
from baton.shared.ops.triton.kernels import attention, caches, indexer
from baton.shared.ops.triton.launch import (
    CELLS,
    Launcher,
    Result,
    ceil_div,
    cover,
    has_wgmma,
    parts_of,
    view,
)
from baton.shared.ops.triton.quantize import Rounded, round_queries
from baton.shared.ops.triton.step import Step

_SPAN = 256
_LOG2_E = np.float32(1.44269504)
_MOST_SCRATCH = 1 << 26  # floats, of spans' results or of the indexer's scores
_INDEXED_KEYS = 1024  # by one program


class Sight(NamedTuple):
    """Which keys a token sees. kernels/keys.py explains it."""

    latent: bool
    window: int
    rate: int = 1
    picks: int = 0

    def most_spans(self, context: int, rows: int) -> int:
        """Returns how many spans so many consecutive rows can see between them."""
        if self.latent:
            far = min(context // self.rate, self.picks or context) if self.rate else 0
            return ceil_div(min(context, self.window) + far, _SPAN)
        reach = ceil_div(self.window + rows - 2, _SPAN) + 1 if self.window else context
        return min(ceil_div(context, _SPAN), reach)


class Tile(NamedTuple):
    queries: int
    run: int  # keys in one step
    warps: int
    stages: int
    widens: bool = False
    in_memory: bool = True


@dataclass(frozen=True)
class Plan:
    """What the kernels know of an attention when they are compiled. It begins with a `Sight`."""

    latent: bool
    window: int
    rate: int
    picks: int
    width: int  # of a value, and of a key's head
    tail: int  # the rest of a key
    block: int
    run: int
    stages: int
    # Whether int8 values are multiplied in bf16. That is just as exact, and wgmma can transpose
    # only floats.
    widens: bool
    in_memory: bool  # whether the result so far waits there, because the registers are full


def tile_for(dtype: torch.dtype, width: int, queries: int) -> Tile:
    """Returns the tile for values of a `width`, when `queries` queries read the same keys. Larger
    tiles than these spill registers. In floats, `queries` must decide neither the run nor the
    tensor cores' instruction, because either could change a rounding."""
    most = 64 if width <= 128 else 32 if width <= 256 else 16
    warps = 4 if width <= 128 else 8
    if dtype == torch.int8:
        if width <= 128 and queries <= 8:
            return Tile(8, _SPAN, warps, 1)
        if not has_wgmma():
            return Tile(min(most, 32, cover(queries, 16)), 64, warps, 1)
        if most == 64 and queries > 32:
            return Tile(most, 64, warps, 1, widens=True)
        return Tile(min(most, cover(queries, 16)), 64, warps, 2 if width <= 256 else 1)
    if dtype == torch.bfloat16 and width <= 128 and has_wgmma():
        return Tile(128, 64, 8, 3, in_memory=False) if queries > 64 else Tile(64, 64, 4, 2)
    if dtype == torch.bfloat16:
        return Tile(most, 64 if width <= 64 else 32, warps, 2)
    return Tile(16, 32 if width <= 64 else 16, 8, 1)


def _ahead(keys: Tensor) -> int:
    """Returns how many bytes of each key to fetch early."""
    size = keys.shape[2] * keys.itemsize
    return size if size % 16 == 0 else 0


class Attention:
    """The caches as one step uses them."""

    def __init__(self, launch: Launcher, step: Step, caches: Mapping[CacheSpec, Cache]) -> None:
        self._launch, self._step, self._caches = launch, step, caches
        self._extent, self._sections = step.extent, step.sections
        self._cuts: dict[int, Tensor] = {}

    def _row_tiles(self, most: int) -> Tensor:
        """Cuts each sequence into runs of up to `most` rows, as `cut_rows` describes them."""
        if most not in self._cuts:
            sections, extent = self._sections, self._extent
            tiles = (extent.rows + extent.sequences * (most - 1)) // most
            self._cuts[most] = self._launch.new(tiles, 2, dtype=torch.int32)
            operands = sections.first_rows, sections.real_rows, self._cuts[most], tiles
            self._launch(attention.cut_rows, (1,), *operands, MOST=most, C=CELLS)
        return self._cuts[most]

    def _keys(self, spec: CacheSpec) -> tuple[Tensor, Tensor | None]:
        cache = self._caches[spec]
        assert isinstance(cache, TritonCache)
        return cache.keys()

    def _source(self, spec: CacheSpec) -> tuple[object, ...]:
        """Returns a cache as the kernels take it. A cache of floats has no scales, so its keys fill
        that unused operand."""
        keys, words = self._keys(spec)
        starts = self._sections.window_starts if spec.window else self._sections.starts
        return view(keys), view(keys if words is None else words), starts

    def store(self, spec: CacheSpec, first: Tensor, second: Tensor | None) -> None:
        widths = tuple(each.shape[-1] for each in (first, second) if each is not None)
        items, together = len(first) * parts_of(first), max(1, 512 // cover(max(widths)))
        slots = self._sections.window_slots if spec.window else self._sections.slots
        self._launch(
            caches.store,
            (ceil_div(items, together),),
            *map(view, (first, second, *self._keys(spec))),
            *(slots, self._sections.positions, items),
            HEADS=parts_of(first),
            RATE=spec.rate,
            WIDTHS=widths,
            COVERS=tuple(map(cover, widths)),
            R=together,
        )

    def pool_groups(self, spec: CacheSpec, biases: Tensor, width: int) -> Tensor:
        out, sections = self._launch.new(self._extent.rows, width), self._sections
        self._launch(
            caches.pool_groups,
            (len(out), ceil_div(width, 128)),
            *(view(self._keys(spec)[0]), sections.tables, sections.window_starts),
            *(sections.positions, biases, view(out)),
            SHAPE=(*biases.shape, width),
            BLOCK=self._extent.block_size,
            C=128,
        )
        return out

    def attend(
        self,
        q: Tensor,
        width: int,
        scale: float,
        sight: Sight,
        near: CacheSpec,
        far: CacheSpec,
        selection: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`near` is the window's cache, and `far` has the other keys. A layer with a single cache
        passes it as both."""
        launch, sections, dtype = self._launch, self._sections, self._keys(far)[0].dtype
        (rows, heads, _), group = q.shape, q.shape[1] // far.heads
        by_position = not (sight.latent and (sight.window or sight.picks))
        shares_rows = by_position and self._step.has_prompts
        tile = tile_for(dtype, width, 128 if shares_rows else group)
        together = max(1, tile.queries // group) if shares_rows else 1
        row_tiles = self._row_tiles(together) if together > 1 else None
        tiles = rows if row_tiles is None else len(row_tiles)
        pieces, items = far.heads * ceil_div(group, tile.queries), rows * heads
        spans = sight.most_spans(self._extent.context, together)
        programs = ceil_div(rows, together) * pieces  # at least, since some tiles may be empty
        is_busy = self._step.has_prompts and programs >= launch.enough_programs
        divided = spans > 1 and not is_busy and spans * items * width <= _MOST_SCRATCH
        places, out = spans if divided else 1, launch.new(rows, heads, width)
        partials = tuple(launch.new(places, items, n) for n in (1, 1, width)) if divided else None
        factor, tail_width = float(np.float32(scale) * _LOG2_E), q.shape[2] - width
        head = self._queries(q[..., :width], dtype, factor)
        tail = self._queries(q[..., width:], dtype, factor) if tail_width else head
        least = 32 if dtype == torch.int8 else 16  # inputs of a product on tensor cores
        steps = tile.run, tile.stages, tile.widens, tile.in_memory
        plan = Plan(*sight, width, tail_width, self._extent.block_size, *steps)
        launch(
            attention.attend,
            (tiles * pieces, places),
            *map(view, (head.values, tail.values, head.scales, tail.scales)),
            *(*self._source(near), *self._source(far), view(selection), sinks),
            *(sections.tables, sections.positions, row_tiles, partials, out, items, places),
            PLAN=plan,
            C=cover(width, least),
            C_TAIL=cover(tail_width, least),
            HEADS=heads,
            GROUP=group,
            SCALE=factor,
            M=tile.queries,
            AHEAD=_ahead(self._keys(far)[0]) if by_position and not shares_rows else 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # The assembler may otherwise stop at 128, and spill.
        )
        if not divided:
            return out
        together = max(1, 128 // cover(width))
        launch(
            attention.finish,
            (ceil_div(items, together),),
            *(partials, sinks, sections.positions, out, items, places),
            PLAN=plan,
            HEADS=heads,
            IN_INTEGERS=dtype == torch.int8,
            num_warps=1 if width <= 256 else 4,
            maxnreg=255,
            result=Result(out, cover(width)),
            R=together,
            C=cover(width),
        )
        return out

    def _queries(self, q: Tensor, dtype: torch.dtype, factor: float) -> Rounded:
        return round_queries(self._launch, q, factor) if dtype == torch.int8 else Rounded(q)

    def select_keys(self, q: Tensor, weights: Tensor, spec: CacheSpec, picks: int) -> Tensor:
        """Each row finds how many keys it sees on the device, so prompts and decodes share a path.
        Rows go in chunks, so that memory does not grow with the square of a prompt's length."""
        launch, sections, (rows, heads, width) = self._launch, self._sections, q.shape
        keys, dtype = self._extent.context // spec.rate, self._keys(spec)[0].dtype
        keys = keys if keys > picks else 0  # Otherwise every row picks all that it sees.
        chunk = max(1, min(rows, _MOST_SCRATCH // max(keys, 1)))
        scores = launch.new(chunk, cover(keys, 16))
        out = launch.new(rows, picks, dtype=torch.int32)
        queries = self._queries(q, dtype, 1.0) if keys else Rounded(q)
        for first in range(0, rows, chunk):
            count = min(chunk, rows - first)
            launch(
                indexer.index_scores,
                (count, ceil_div(keys, _INDEXED_KEYS)),
                *(view(queries.values), view(queries.scales), view(weights), *self._source(spec)),
                *(sections.tables, sections.positions, view(scores), first),
                HEADS=heads,
                WIDTH=width,
                RATE=spec.rate,
                PICKS=picks,
                BLOCK=self._extent.block_size,
                M=cover(heads, 16),
                C=cover(width, 32),
                RUN=16 if dtype == torch.float32 else 64,
                KEYS=_INDEXED_KEYS,
                num_stages=2,
            )
            operands = view(scores), sections.positions, view(out), first
            launch(indexer.top_positions, (count,), *operands, RATE=spec.rate, PICKS=picks, C=1024)
        return out
