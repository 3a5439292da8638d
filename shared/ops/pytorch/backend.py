"""The torch back end. It promises closeness to the native one, not equal bits."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.interface import (
    Backend,
    Cache,
    CacheSpec,
    Draw,
    Forward,
    MatrixFormat,
    Program,
)
from baton.shared.ops.pytorch import packing
from baton.shared.ops.pytorch.ops import TorchOps, ranked
from baton.shared.ops.row_cache import RowCache
from baton.shared.parallel.communicators import SINGLE_RANK, Communicators


class TorchBackend(Backend):
    """Runs each forward pass eagerly, on the CPU or on a GPU."""

    name = "torch"
    exact = False
    layout = "plain"  # part of the packed file's name
    interleaves_halves = False
    shares_memory = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.torch_threads = 1

    def set_threads(self, threads: int) -> None:
        self.torch_threads = threads

    def tune(self, folder: Path) -> None:
        """Does nothing, because torch chooses its own kernels."""

    def abort_collectives(self, communicators: Communicators) -> None:
        communicators.abort_torch()

    def close(self) -> None:
        """Does nothing, because the threads are torch's."""

    def encode(self, matrix: Tensor, encoding: Encoding) -> Parts:
        return encoding.encode(matrix)

    def pack(self, parts: Parts, form: MatrixFormat) -> list[Tensor]:
        return packing.pack(parts, form)

    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache:
        return RowCache(spec, slots, dtype, self.device)

    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators = SINGLE_RANK,
    ) -> Program:
        def run(batch: Batch) -> Tensor:
            return forward(TorchOps(batch, caches, self.device, communicators))

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_draw(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        tokens = [token, *ranked(logits, top)[1].tolist()]
        return list(zip(tokens, logits.log_softmax(-1)[tokens].tolist(), strict=True))


def _draw(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / draw.temperature).exp()
    tokens = torch.arange(len(logits), device=logits.device)
    if draw.top_k or draw.top_p < 1 or draw.min_p > 0:
        tokens = ranked(logits, draw.top_k or len(logits))[1]
        weights = weights[tokens]
        before = weights.cumsum(0) - weights
        weights = weights * ((before < draw.top_p * weights.sum()) & (weights >= draw.min_p))
    running = weights.cumsum(0)
    index = torch.searchsorted(running, draw.uniform * running[-1], right=True)
    return int(tokens[index.clamp_max(len(tokens) - 1)])
