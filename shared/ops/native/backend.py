"""The native back end. A token's logits depend on its prefix alone, bit for bit."""

import functools
import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from baton.shared.cores import CoreShare
from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4
from baton.shared.ops.interface import (
    Backend,
    Cache,
    CacheSpec,
    Draw,
    Forward,
    Matrices,
    MatrixFormat,
    Program,
)
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.native import packing
from baton.shared.ops.native.arena import Arena
from baton.shared.ops.native.cache import NativeCache
from baton.shared.ops.native.library import ArrayTable, Library
from baton.shared.ops.native.recorder import Recorder
from baton.shared.ops.native.recording import Recording
from baton.shared.ops.native.tuning import Trial, Tuning, best_tuning
from baton.shared.ops.row_cache import RowCache
from baton.shared.parallel.communicators import SINGLE_RANK, Communicators
from baton.shared.parallel.ring_buffers import RingBuffers

# The rows, and the number of matrices of 4 MB, with which these choices are timed.
_TRIAL_SIZES = {"shifted_sums": (12, 2), "shared_stretches": (9, 32)}


class Replay:
    """A program that records its forward pass once, and replays the recording for each batch."""

    def __init__(
        self,
        recording: Recording,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        communicators: Communicators,
    ) -> None:
        # They own the memory that the recorded calls point to.
        self._owners = forward, caches, communicators
        self._recording = recording
        result = forward(Recorder(recording, caches, communicators))
        self._max_rows = len(result)
        # The views are cached, because making one is slow.
        self._first_rows = functools.cache(lambda rows: result[:rows])

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"{len(batch.tokens)} rows in a program for {self._max_rows}")
        return self._first_rows(self._recording.play(batch))


class NativeBackend(Backend):
    """Runs the kernels of one instruction set, on a thread pool of its own."""

    exact = True
    layout = "tiled"
    interleaves_halves = True
    shares_memory = True
    device = torch.device("cpu")
    torch_threads = 1  # The idle threads of a larger team would spin on the kernels' cores.

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._library = Library(instruction_set)

    def set_threads(self, threads: int) -> None:
        self._library.set_threads(threads)

    def set_tuning(self, tuning: Tuning) -> None:
        """It applies to programs that are prepared later."""
        self._library.tuning = tuning

    def tune(self, folder: Path) -> None:
        self.set_tuning(best_tuning(f"{self.name} kernels", folder, self._trials))

    def _trials(self, choice: str) -> Callable[[Tuning], Trial]:
        """A lone row reads 256 MB, which is more than the processor's caches hold. Like a model,
        it reads many small matrices, because some ways of reading are slow to start."""
        of_codes = choice in ("non_temporal", "code_streams")
        encoding = FittedInt4() if of_codes else Int8.rotating(1024)
        rows, count = _TRIAL_SIZES.get(choice, (1, 64))
        tiles = (1 << 22) // (packing.TILE * encoding.row_bytes(1024))
        form = MatrixFormat(tiles * packing.TILE, 1024, encoding)
        tile = self.pack(self.encode(torch.ones(packing.TILE, form.inputs), form.encoding), form)
        stack = [
            lazy_zeros(count, 1, tiles, each.shape[1], dtype=each.dtype).copy_(each)
            for each in tile
        ]
        x = torch.ones(rows, form.inputs)
        matrices = [Matrices(form, list(parts)) for parts in zip(*stack, strict=True)]

        def trial(tuning: Tuning) -> Trial:
            self.set_tuning(tuning)
            program = self.prepare(
                lambda ops: [ops.linear(x, each) for each in matrices][-1], {}, rows
            )
            return functools.partial(program, Batch.of_states(x))

        return trial

    def share_cores(self, share: CoreShare) -> None:
        """Makes the number of threads follow this worker's share of the machine's cores."""
        self._library.set_threads(share.cores, share)

    def abort_collectives(self, communicators: Communicators) -> None:
        communicators.abort_torch()
        for link in communicators.links.values():
            if isinstance(link, RingBuffers):
                self._library.call("abort_transfers", 0, *link)

    def close(self) -> None:
        self._library.set_threads(1)

    def encode(self, matrix: Tensor, encoding: Encoding) -> Parts:
        return packing.encode(self._library, matrix, encoding)

    def pack(self, parts: Parts, form: MatrixFormat) -> list[Tensor]:
        return packing.pack(parts, form)

    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache:
        if spec.shared_by_heads:
            return RowCache(spec, slots, dtype, self.device)
        return NativeCache(self._library, spec, slots, dtype)

    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators = SINGLE_RANK,
    ) -> Program:
        return Replay(Recording(self._library, Arena(max_rows)), forward, caches, communicators)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        tokens = array("i", [0] * len(draws))
        settings = ArrayTable(array("d", itertools.chain(*draws)), len(Draw._fields))
        self._library.call("sample", len(draws), logits, settings, ArrayTable(tokens, 1))
        return tokens.tolist()

    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        tokens = torch.full((1 + min(top, len(logits)),), token, dtype=torch.int32)
        values = torch.empty(len(tokens))
        self._library.call("logprobs", 1, logits, tokens, values)
        return list(zip(tokens.tolist(), values.tolist(), strict=True))
