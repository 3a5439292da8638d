"""The Triton back end. A token's logits depend on its prefix alone, bit for bit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from baton.shared.errors import SetupError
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
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import usable_instruction_sets
from baton.shared.ops.triton import packing, sampling
from baton.shared.ops.triton.cache import TritonCache
from baton.shared.ops.triton.launch import INTERPRETED, Launcher
from baton.shared.ops.triton.program import TritonProgram, on_device
from baton.shared.parallel.communicators import SINGLE_RANK, Communicators


class TritonBackend(Backend):
    """Runs on a GPU or, under Triton's interpreter, on the CPU."""

    name = "triton"
    exact = True
    layout = "gpu"
    interleaves_halves = True
    shares_memory = False
    torch_threads = 1

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise SetupError("--kernels triton needs --device cuda, or else TRITON_INTERPRET=1.")
        if device.type == "cuda" and INTERPRETED:
            raise SetupError("TRITON_INTERPRET=1 runs on the CPU. Drop it or --device cuda.")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise SetupError("The Triton kernels need a GPU of compute capability 8.0 or more.")
        if not (usable := usable_instruction_sets()):
            raise SetupError(
                "The Triton back end rounds weights with the native kernels, which are not built. "
                "Install a C++20 compiler, then install Baton again."
            )
        if INTERPRETED:
            from baton.shared.ops.triton.interpreter import adapt_interpreter

            adapt_interpreter()
        self.device = device
        self.launcher = Launcher(device)
        self._encoder = NativeBackend(usable[0])
        self._encoder.set_threads(1)

    def set_threads(self, threads: int) -> None:
        """Does nothing, because the host only launches kernels."""

    def tune(self, folder: Path) -> None:
        """Does nothing, because tiles follow from shapes alone."""

    def abort_collectives(self, communicators: Communicators) -> None:
        communicators.abort_torch()

    def close(self) -> None:
        self._encoder.close()

    def encode(self, matrix: Tensor, encoding: Encoding) -> Parts:
        return self._encoder.encode(matrix, encoding)

    def pack(self, parts: Parts, form: MatrixFormat) -> list[Tensor]:
        return packing.pack(parts, form)

    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache:
        return TritonCache(spec, slots, dtype, self.device)

    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators = SINGLE_RANK,
    ) -> Program:
        return TritonProgram(forward, caches, max_rows, communicators, self.launcher)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        with on_device(self.device):
            return sampling.sample(self.launcher, logits, draws).tolist()

    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        with on_device(self.device):
            return sampling.logprobs(self.launcher, logits, token, top)
