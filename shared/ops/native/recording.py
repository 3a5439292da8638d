"""A recorded forward pass."""

from collections.abc import Callable, Sequence

from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.native.arena import Arena
from baton.shared.ops.native.library import KernelCalls, Library, Step, Value


class Recording:
    """Runs of native kernel calls, with Python functions between them where a step needs one."""

    def __init__(self, library: Library, arena: Arena) -> None:
        self.library = library
        self.arena = arena
        self._segments: list[KernelCalls | Callable[[Batch, Step], None]] = []

    def add(self, kernel: str, *values: Value) -> None:
        """Appends a kernel call."""
        calls = self._segments[-1] if self._segments else None
        if not isinstance(calls, KernelCalls):
            self._segments.append(calls := self.library.new_calls())
        calls.add(kernel, *values)

    def add_python(
        self, compute: Callable[..., Sequence[Tensor]], outs: Sequence[Tensor], *inputs: Tensor
    ) -> None:
        """Appends a Python function. At each step, the results of compute(batch, *inputs) are
        copied into `outs`, and the length of the last result becomes the step's number of rows."""
        targets = [self.arena.unowned(tensor) for tensor in outs]
        arguments = [self.arena.unowned(tensor) for tensor in inputs]

        def run(batch: Batch, step: Step) -> None:
            results = compute(batch, *(argument[: step.rows] for argument in arguments))
            for target, result in zip(targets, results, strict=True):
                target[: len(result)] = result
            step.rows = len(results[-1])

        self._segments.append(run)

    def play(self, batch: Batch) -> int:
        """Runs the recording on a batch, and returns the number of rows in its result."""
        step = Step.of(batch)
        for segment in self._segments:
            if isinstance(segment, KernelCalls):
                segment.run(step)
            else:
                segment(batch, step)
        return int(step.rows)
