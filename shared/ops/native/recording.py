"""A recorded forward pass: runs of native calls, and Python where it must see the batch."""

from collections.abc import Callable, Sequence

from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.native.arena import Arena
from baton.shared.ops.native.library import Calls, Library, Step, Value


class Recording:
    def __init__(self, library: Library, arena: Arena) -> None:
        self.library = library
        self.arena = arena
        self._segments: list[Calls | Callable[[Batch, Step], None]] = []

    def add(self, kernel: str, *values: Value) -> None:
        calls = self._segments[-1] if self._segments else None
        if not isinstance(calls, Calls):
            self._segments.append(calls := self.library.new_calls())
        calls.add(kernel, *values)

    def add_python(
        self, compute: Callable[..., Sequence[Tensor]], outs: Sequence[Tensor], *inputs: Tensor
    ) -> None:
        """At each step, `outs` get compute(batch, *inputs). The last one's rows become the rows."""
        targets = [self.arena.unowned(tensor) for tensor in outs]
        arguments = [self.arena.unowned(tensor) for tensor in inputs]

        def run(batch: Batch, step: Step) -> None:
            results = compute(batch, *(argument[: step.rows] for argument in arguments))
            for target, result in zip(targets, results, strict=True):
                target[: len(result)] = result
            step.rows = len(results[-1])

        self._segments.append(run)

    def play(self, batch: Batch) -> int:
        """Returns how many rows are left at the end."""
        step = Step.of(batch)
        for segment in self._segments:
            if isinstance(segment, Calls):
                segment.run(step)
            else:
                segment(batch, step)
        return int(step.rows)
