"""One call of a kernel, and the shapes that it is given."""

import functools
import operator
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
# Otherwise the compiler fuses multiplies and adds as it likes, and its library flushes denormals.
IEEE = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
CELLS = 1024  # of one program of a light kernel
_MOST_HELD = 4  # launches. That reaches from the norm before a router to the experts.
_interpreting = threading.Lock()  # The interpreter keeps its state in globals.

View = tuple[Tensor, int, int]


@dataclass(frozen=True)
class Result:
    """A new tensor that a launch computes. If the launch can round it too, a program has `columns`
    of its last dimension."""

    tensor: Tensor
    columns: int = 0

    def begins(self, x: Tensor) -> bool:
        return x.untyped_storage() is self.tensor.untyped_storage() and not x.storage_offset()

    def can_round(self, x: Tensor, group: int) -> bool:
        is_whole = self.begins(x) and x.is_contiguous() and x.numel() == self.tensor.numel()
        widths = x.shape[-1], self.tensor.shape[-1], self.columns
        return is_whole and all(each and each % group == 0 for each in widths)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    settings: dict[str, object]  # the kernel's constants, and the compiler's options
    result: Result | None = None
    added: dict[str, object] = field(default_factory=dict)  # for the work of later operations

    @property
    def options(self) -> dict[str, object]:
        return self.settings | self.added | IEEE | {"launch_pdl": capability() >= 90}

    def run(self) -> None:
        if not INTERPRETED:
            self.kernel[self.grid](*self.arguments, **self.options)
            return
        with _interpreting, np.errstate(all="ignore"):  # Masked lanes may compute anything.
            self.kernel[self.grid](*self.arguments, **self.options)


@dataclass
class Launcher:
    """Allocates on a device, and hands launches to `take`, which runs them or keeps them.

    While it is `fusing`, it holds the latest launches back. An operation can then add its work to
    the launch that computes its input, which saves a kernel and a pass over memory.
    """

    device: torch.device
    take: Callable[[Launch], None] = operator.methodcaller("run")
    enough_programs: int = 128  # to fill the GPU
    _most_held: int = 0
    _held: deque[Launch] = field(default_factory=deque)

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: object,
        result: Result | None = None,
        **settings: object,
    ) -> None:
        if all(grid):
            self._held.append(Launch(kernel, grid, arguments, settings, result))
            self._release(self._most_held)

    def fusing(self) -> "Launcher":
        """Until its `flush`, nothing but its own launches may touch their operands."""
        return Launcher(self.device, self.take, self.enough_programs, _MOST_HELD)

    def flush(self) -> None:
        """Lets all launches go. That must precede one that changes a tensor in place."""
        self._release(0)

    def _release(self, kept: int) -> None:
        while len(self._held) > kept:
            self.take(self._held.popleft())

    def add_to_last(self, kernel: Any, x: Tensor, **operands: object) -> bool:
        """Gives the last launch more operands, if it is a plain one of `kernel` and x is its
        result, or the first columns of each of its parts."""
        last = self._held[-1] if self._held else None
        if not (last and last.kernel is kernel and last.result and last.result.begins(x)):
            return False
        if last.added or _outline(x) != _outline(last.result.tensor):
            return False
        last.added.update(operands)
        return True

    def add_rounding(self, x: Tensor, group: int, **operands: object) -> bool:
        """Gives the launch that computes x the operands of `store_rounded`, if it is still held and
        each of its programs has whole groups."""
        for each in self._held:
            if each.result and each.result.can_round(x, group) and "values" not in each.added:
                each.added.update(operands)
                return True
        return False

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def tiled(
        self, kernel: Any, like: Tensor, *arguments: object, rounds: bool = False, **settings: Any
    ) -> None:
        """Launches a kernel that uses `cells`, over a tensor's shape. If the kernel `rounds` on
        request, that tensor is its result."""
        parts, width = parts_of(like), like.shape[-1]
        columns = min(cover(width), CELLS)
        items, together = len(like) * parts, CELLS // columns
        grid = ceil_div(items, together), ceil_div(width, columns)
        result = Result(like, columns) if rounds else None
        tile = parts, width, together, columns
        self(kernel, grid, *arguments, items, result=result, TILE=tile, **settings)


@functools.cache
def capability() -> int:
    """Returns the GPU's compute capability, times ten. The interpreter stands for an H100."""
    return 90 if INTERPRETED else int(triton.runtime.driver.active.get_current_target().arch)


def has_wgmma() -> bool:
    """Whether tensor cores read operands from shared memory, which leaves registers for larger
    tiles."""
    return capability() == 90


def view(x: Tensor | None) -> View | None:
    """Describes [rows, width] or [rows, parts, width]. A lone part serves as every part."""
    if x is None:
        return None
    assert x.shape[-1] == 1 or x.stride(-1) == 1 or not x.numel()
    return x, *_strides(x)


def _strides(x: Tensor) -> tuple[int, int]:
    return x.stride(0), x.stride(1) if parts_of(x) > 1 else 0


def _outline(x: Tensor) -> tuple[int, ...]:
    return len(x), parts_of(x), *_strides(x)


def parts_of(x: Tensor) -> int:
    return x.shape[1] if x.ndim == 3 else 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cover(size: int, least: int = 1) -> int:
    """Returns the least power of two that is at least `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()
