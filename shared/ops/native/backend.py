"""The native back end. A token's logits depend on its prefix alone, bit for bit."""

import functools
import itertools
from array import array
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from baton.shared.cores import CoreShare
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import (
    Backend,
    Cache,
    CacheSpec,
    Draw,
    Forward,
    Int8Rows,
    MatrixFormat,
    Program,
)
from baton.shared.ops.native import packing
from baton.shared.ops.native.arena import Arena
from baton.shared.ops.native.cache import NativeCache
from baton.shared.ops.native.library import Library, Table
from baton.shared.ops.native.recorder import Recorder
from baton.shared.ops.native.tape import Tape
from baton.shared.ops.row_cache import RowCache
from baton.shared.parallel.network import ALONE, Network


class Replay:
    def __init__(
        self, tape: Tape, forward: Forward, caches: Mapping[CacheSpec, Cache], network: Network
    ) -> None:
        self._owners = forward, caches, network  # of the memory that the calls point to
        self._tape = tape
        result = forward(Recorder(tape, caches, network))
        self._max_rows = len(result)
        # A new view is slow to make.
        self._first_rows = functools.cache(lambda rows: result[:rows])

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.tokens) > self._max_rows:
            raise ValueError(f"{len(batch.tokens)} rows in a program for {self._max_rows}")
        return self._first_rows(self._tape.play(batch))


class NativeBackend(Backend):
    layout = "tiled"
    shares_memory = True
    device = torch.device("cpu")

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._library = Library(instruction_set)

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(1)  # Its idle threads would spin on the kernels' cores.
        self._library.set_threads(threads)

    def share_cores(self, share: CoreShare) -> None:
        self._library.set_threads(share.cores, share)

    def pack(self, matrix: Tensor | Int8Rows, form: MatrixFormat) -> list[Tensor]:
        return packing.pack(self._library, matrix, form)

    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache:
        if spec.shared_by_heads:
            return RowCache(spec, slots, dtype, self.device)
        return NativeCache(self._library, spec, slots, dtype)

    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        network: Network = ALONE,
    ) -> Program:
        return Replay(Tape(self._library, Arena(max_rows)), forward, caches, network)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        tokens = array("i", [0] * len(draws))
        settings = Table(array("d", itertools.chain(*draws)), len(Draw._fields))
        self._library.call("sample", len(draws), logits, settings, Table(tokens, 1))
        return tokens.tolist()

    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        tokens = torch.full((1 + min(top, len(logits)),), token, dtype=torch.int32)
        values = torch.empty(len(tokens))
        self._library.call("logprobs", 1, logits, tokens, values)
        return list(zip(tokens.tolist(), values.tolist(), strict=True))
