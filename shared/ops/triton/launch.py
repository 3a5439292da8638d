"""One call of a kernel, and the shapes that it is given."""

import functools
import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
# Otherwise the compiler fuses multiplies and adds as it likes, and its library flushes denormals.
IEEE = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_CELLS = 1024  # of one program of a light kernel
_interpreting = threading.Lock()  # The interpreter keeps its state in globals.

View = tuple[Tensor, int, int]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    settings: dict[str, object]  # the kernel's constants, and the compiler's options

    def run(self) -> None:
        if not INTERPRETED:
            self.kernel[self.grid](*self.arguments, **self.settings)
            return
        with _interpreting, np.errstate(all="ignore"):  # Masked lanes may compute anything.
            self.kernel[self.grid](*self.arguments, **self.settings)


@dataclass(frozen=True)
class Launcher:
    """Allocates on a device, and hands launches to `take`, which runs them or keeps them."""

    device: torch.device
    take: Callable[[Launch], None] = operator.methodcaller("run")

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **settings: object
    ) -> None:
        if all(grid):
            self.take(Launch(kernel, grid, arguments, settings | IEEE))

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def tiled(self, kernel: Any, like: Tensor, *arguments: object, **settings: object) -> None:
        """Launches a kernel that uses `cells`, over a tensor's shape."""
        parts, width = parts_of(like), like.shape[-1]
        columns = min(cover(width), _CELLS)
        items, together = len(like) * parts, _CELLS // columns
        grid = ceil_div(items, together), ceil_div(width, columns)
        self(kernel, grid, *arguments, items, TILE=(parts, width, together, columns), **settings)


@functools.cache
def has_wgmma() -> bool:
    """Whether tensor cores read operands from shared memory, which leaves registers for larger
    tiles. The interpreter uses the larger tiles too."""
    return INTERPRETED or bool(triton.runtime.driver.active.get_current_target().arch == 90)


def view(x: Tensor | None) -> View | None:
    """Describes [rows, width] or [rows, parts, width]. A lone part serves as every part."""
    if x is None:
        return None
    assert x.shape[-1] == 1 or x.stride(-1) == 1 or not x.numel()
    return x, x.stride(0), x.stride(1) if parts_of(x) > 1 else 0


def parts_of(x: Tensor) -> int:
    return x.shape[1] if x.ndim == 3 else 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cover(size: int, least: int = 1) -> int:
    """Returns the least power of two that is at least `size` and `least`."""
    return 1 << (max(size, least) - 1).bit_length()
