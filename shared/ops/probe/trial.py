"""A case of the probe, and the source of its fixed inputs."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.interface import Backend, Cache, CacheSpec, Forward


class Trial:
    """One case's run on one back end.

    Its inputs depend on the case's name alone. They are made from the bytes of a hash by exact
    operations, because the bits of torch's random floats differ between processors.
    """

    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self._name, self._draws = name, 0

    def integers(self, low: int, end: int, *shape: int) -> Tensor:
        """Returns int32 from `low` up to `end`, on the CPU."""
        self._draws += 1
        stream = hashlib.shake_128(f"{self._name} {self._draws}".encode())
        words = torch.frombuffer(bytearray(stream.digest(4 * math.prod(shape))), dtype=torch.int32)
        return (words % (end - low) + low).view(shape)

    def cpu_floats(self, *shape: int, size: float = 1.0) -> Tensor:
        """Returns floats within `size` of zero, with full mantissas and various exponents."""
        bits = self.integers(0, 1 << 26, *shape)
        values = ((bits >> 2) - (1 << 23)).float() / (1 << (23 + (bits & 3))).float()
        return values * size

    def floats(self, *shape: int, size: float = 1.0) -> Tensor:
        """Returns `cpu_floats` on the back end's device."""
        return self.placed(self.cpu_floats(*shape, size=size))

    def shuffled(self, count: int) -> Tensor:
        """Returns the numbers up to `count` in some order, on the CPU."""
        return self.integers(0, 1 << 30, count).argsort(stable=True).int()

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.device)

    def run(
        self, forward: Forward, rows: Batch | int, caches: Mapping[CacheSpec, Cache] | None = None
    ) -> Tensor:
        """Returns the result of a forward pass on a batch, or on so many rows."""
        batch = rows if isinstance(rows, Batch) else one_sequence([0] * rows)
        program = self.backend.prepare(forward, caches or {}, len(batch.tokens))
        return program(batch).to("cpu", copy=True)


def one_sequence(tokens: Sequence[int], start: int = 0) -> Batch:
    """Returns a batch for a forward pass that uses no cache."""
    batch = Batch(block_size=start + len(tokens))
    batch.add(tokens, start, [0], len(tokens))
    return batch


@dataclass(frozen=True)
class Case:
    """A named computation whose results are compared between back ends."""

    name: str
    compute: Callable[[Trial], Sequence[Tensor]]
    exact: bool = True  # whether docs/arithmetic.md defines its bits
    short: bool = False  # whether the check at start-up (`short_form`) always runs it
    encoding: Encoding | None = None  # That check also runs it for a model with such matrices.

    def results(self, backend: Backend) -> list[Tensor]:
        return [each.cpu() for each in self.compute(Trial(backend, self.name))]
