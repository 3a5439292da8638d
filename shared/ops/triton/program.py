"""Runs a forward pass: as a graph if the step is small, and otherwise launch by launch."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Cache, CacheSpec, Forward
from baton.shared.ops.triton.collectives import TritonCollectives
from baton.shared.ops.triton.graphs import Graphs, Replay
from baton.shared.ops.triton.kernels import rowwise
from baton.shared.ops.triton.launch import Launcher, cover, view
from baton.shared.ops.triton.ops import TritonOps
from baton.shared.ops.triton.step import Extent, Step, numbers_of, staged
from baton.shared.parallel.communicators import Communicators

# Of a step's rows. With more, a large model's kernels take longer than Python takes to launch them.
_ROWS = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048
_OUTPUTS = 8, 64, 256  # of the sequences and the output rows in a step with prompts
_LEAST_CONTEXT = 256
_LEAST_BUFFER = 1 << 20


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the thread's current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class _Captured(NamedTuple):
    replay: Replay
    keeps_outputs: bool


class TritonProgram:
    """A step is padded to an `Extent`. A decode step's extent is captured when it first comes up.
    Steps with prompts vary more, so theirs is captured the second time. All captures read one
    buffer of numbers and one of hidden states, and write one result.

    Steps of several ranks are not captured, because NCCL needs all of them to capture together.
    """

    def __init__(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators,
        launcher: Launcher,
    ) -> None:
        self._forward, self._caches, self._communicators = forward, caches, communicators
        self._launcher, self._device = launcher, launcher.device
        self._most_rows = _bucket(min(max_rows, _ROWS[-1]), _ROWS)
        self._most_outputs = min(self._most_rows, _OUTPUTS[-1])
        self._constants: dict[Tensor, Tensor] = {}
        self._graphs = Graphs(self._device)
        self._captured: dict[Extent, _Captured] = {}
        self._seen: set[Extent] = set()
        self._numbers = launcher.new(0, dtype=torch.int32)
        self._hidden: Tensor | None = None
        self._result: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        with on_device(self._device):
            if extent := self._extent_to_replay(batch):
                result = self._replayed(batch, extent)
            else:
                step = Step.of(batch, self._device)
                result, _ = self._pass(batch, step, batch.hidden, self._launcher)
            # KV moves on another stream once a step has ended. Sampling waits for the others.
            if not batch.output_rows and self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        return result

    def _extent_to_replay(self, batch: Batch) -> Extent | None:
        rows, sequences = len(batch.tokens), len(batch.block_starts)
        only_decodes = batch.decodes == sequences
        outputs = rows if only_decodes else max(sequences, len(batch.output_rows))
        fits = 0 < rows <= self._most_rows and outputs <= self._most_outputs
        if not fits or self._communicators.links:
            return None
        rows, context = _bucket(rows, _ROWS), cover(max(batch.positions) + 1, _LEAST_CONTEXT)
        outputs = min(rows, _bucket(outputs, _OUTPUTS))
        # With fewer sequences than rows, attention lets a prompt's rows share their keys.
        sequences = outputs if only_decodes or sequences == rows else min(outputs, rows - 1)
        extent = Extent(rows, outputs, sequences, context, batch.block_size, padded=True)
        if only_decodes or extent in self._seen:
            return extent
        if batch.hidden is None:  # A pass from hidden states has too few launches to gain.
            self._seen.add(extent)
        return None

    def _pass(
        self, batch: Batch, step: Step, hidden: Tensor | None, launcher: Launcher
    ) -> tuple[Tensor, bool]:
        """Returns the result, and whether it has only the output rows."""
        comm = TritonCollectives(self._communicators, batch.exchange, batch.rank_rows)
        # Between ranks, torch moves the tensors, so no launch may be held back.
        own = launcher if self._communicators.links else launcher.fusing()
        ops = TritonOps(
            own, step, self._caches, hidden, self._constants, comm, batch.rank_output_rows
        )
        result = self._forward(ops)
        own.flush()
        return result, ops.keeps_outputs

    def _replayed(self, batch: Batch, extent: Extent) -> Tensor:
        self._fill(batch, extent)
        if captured := self._captured.get(extent):
            captured.replay()
        else:
            captured = self._captured[extent] = self._run_and_capture(batch, extent)
        assert self._result is not None
        return self._result[: len(batch.output_rows if captured.keeps_outputs else batch.tokens)]

    def _fill(self, batch: Batch, extent: Extent) -> None:
        numbers = numbers_of(batch, extent)
        if len(numbers) > len(self._numbers):
            self._captured.clear()  # They read the old buffer.
            self._graphs = Graphs(self._device)
            size = cover(2 * len(numbers), _LEAST_BUFFER)
            self._numbers = self._launcher.new(size, dtype=torch.int32)
        self._numbers[: len(numbers)].copy_(staged(numbers, self._device), non_blocking=True)
        if batch.hidden is not None:
            if self._hidden is None:
                self._hidden = batch.hidden.new_zeros(self._most_outputs, batch.hidden.shape[1])
            self._hidden[: len(batch.hidden)] = batch.hidden

    def _run_and_capture(self, batch: Batch, extent: Extent) -> _Captured:
        """The run compiles the kernels and allocates what lasts, which a capture cannot do."""
        step, keeps_outputs = Step(extent, self._numbers), False
        hidden = None if self._hidden is None else self._hidden[: extent.rows]

        def work(launcher: Launcher) -> None:
            nonlocal keeps_outputs
            result, keeps_outputs = self._pass(batch, step, hidden, launcher)
            if self._result is None:
                rows = self._most_outputs if keeps_outputs else self._most_rows
                self._result = launcher.new(rows, *result.shape[1:], dtype=result.dtype)
            operands = view(result), None, view(self._result)
            launcher.tiled(rowwise.take_rows, result, *operands, SCALE=1.0)

        work(self._launcher)
        return _Captured(self._graphs.capture(work), keeps_outputs)


def _bucket(count: int, sizes: tuple[int, ...]) -> int:
    return next(size for size in sizes if size >= count)
