"""Computes a packed file's tensors on several threads, and writes them in order."""

import contextlib
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from baton.shared.machine import return_free_memory
from baton.shared.models.lazy_tensor import LazyTensor, concatenated, rows_of
from baton.shared.models.packed_file import PackedWriter
from baton.shared.ops.interface import PACK_ROWS
from baton.shared.torch_threads import limit_torch_threads

log = logging.getLogger(__name__)

PIECE_VALUES = 1 << 21  # A larger matrix is packed in runs of rows of about this size.
_WORKING_BYTES = 16  # for each value of a piece: its floats, and copies on the way to the layout


@dataclass(frozen=True, eq=False)
class PackTask:
    """How to write one weight to the packed file."""

    keys: Sequence[str]  # of its tensors in the file: the data, and then any scales and bias
    sources: Sequence[LazyTensor]
    pack: Callable[[LazyTensor], list[Tensor]]  # gives a tensor for each key
    encoding: str  # Whatever else decides the bytes. It is part of the file's name.
    size: int  # in bytes, near enough
    stacked: bool = False  # whether the tensors have a first dimension that counts the sources
    parts: int = 1  # A piece takes the same run of rows from each of a source's equal parts.

    def pieces(self) -> Iterator[LazyTensor]:
        for source in self.sources:
            rows, width = source.shape[0] // self.parts, self.parts * math.prod(source.shape[1:])
            run = max(1, PIECE_VALUES // width // PACK_ROWS) * PACK_ROWS
            if run >= rows:
                yield source
                continue
            for start in range(0, rows, run):
                stop, firsts = min(start + run, rows), range(0, source.shape[0], rows)
                runs = [rows_of(source, range(first + start, first + stop)) for first in firsts]
                yield concatenated(runs) if self.parts > 1 else runs[0]


_Packed = tuple[PackTask, list[Tensor]]


def pack(
    tasks: Sequence[PackTask],
    writer: PackedWriter,
    threads: int,
    memory: int,
    check: Callable[[], None],
) -> None:
    """Writes the tasks' tensors, with about `memory` bytes for the pieces that are under way.
    `check` is called between pieces, and may raise to give up."""
    progress = _Progress(sum(task.size for task in tasks))
    with contextlib.closing(_computed(tasks, threads, memory, check)) as results:
        for task, group in itertools.groupby(results, key=lambda result: result[0]):
            _write(task, (tensors for _, tensors in group), writer)
            progress.add(task.size)
    return_free_memory()  # Each thread had a heap of its own.


def _write(task: PackTask, pieces: Iterable[list[Tensor]], writer: PackedWriter) -> None:
    small: list[list[Tensor]] = []  # Scales and biases wait until the data is written.

    def data() -> Iterator[Tensor]:
        for first, *rest in pieces:
            small.append(rest)
            yield first

    stack = len(task.sources) if task.stacked else None
    writer.add(task.keys[0], data(), stack)
    for key, tensors in zip(task.keys[1:], zip(*small, strict=True), strict=True):
        writer.add(key, tensors, stack)


def _computed(
    tasks: Sequence[PackTask], threads: int, memory: int, check: Callable[[], None]
) -> Generator[_Packed, None, None]:
    """Yields each piece's tensors in order, while the threads work ahead."""
    ahead: deque[tuple[PackTask, Future[list[Tensor]], int]] = deque()

    def oldest() -> _Packed:
        check()
        task, future, _ = ahead.popleft()
        return task, future.result()

    def compute(task: PackTask, piece: LazyTensor) -> list[Tensor]:
        return [tensor.contiguous() for tensor in task.pack(piece)]

    pool = ThreadPoolExecutor(threads, "packing", limit_torch_threads, (1,))
    try:
        for task in tasks:
            for piece in task.pieces():
                cost = math.prod(piece.shape) * _WORKING_BYTES
                while ahead and (
                    len(ahead) >= 4 * threads or cost + sum(each[2] for each in ahead) > memory
                ):
                    yield oldest()
                ahead.append((task, pool.submit(compute, task, piece), cost))
        while ahead:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


class _Progress:
    """Reports the progress of packing in log lines. A bar would not do, because several processes
    share the terminal."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown = total, 0, time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._shown > 2:
            self._shown = time.monotonic()
            log.info("Packing: %d%%", 100 * self._done // self._total)
