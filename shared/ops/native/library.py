"""The ctypes binding of the C interface in csrc/program.cpp. Its calls release the GIL."""

import ctypes
import functools
import importlib.util
import weakref
from array import array
from ctypes import c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.cores import CoreShare
from baton.shared.moe.exchange import EXCHANGES
from baton.shared.ops.batch import Batch
from baton.shared.ops.native.tuning import UNMEASURED

# The best comes first.
INSTRUCTION_SETS = ("avx512", "avx512vnni", "avxvnni", "avx2", "i8mm", "dotprod", "portable")
_TYPES = (
    torch.float32,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.float64,
    torch.float16,
)
_ARRAYS = (
    "tokens",
    "positions",
    "slots",
    "row_starts",
    "block_starts",
    "blocks",
    "output_rows",
    "rank_rows",
    "rank_output_rows",
    "state_segments",
    "segment_starts",
    "window_slots",
    "window_starts",
    "window_blocks",
)
_EXCHANGES = list(EXCHANGES)


class ArrayTable(NamedTuple):
    """A kernel's argument as rows in a plain array, which is far quicker to make than a tensor."""

    values: "array[int] | array[float]"
    width: int


Value = Tensor | ArrayTable | float | None


class _Argument(ctypes.Structure):
    """Mirrors `Argument` in csrc/kernel.h."""

    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("rows", "parts", "width", "row_stride", "part_stride")),
        ("type", c_int32),
        ("number", c_double),
    )


class Step(ctypes.Structure):
    """Mirrors `Step` in csrc/kernel.h. It points into its batch, which must outlive it."""

    _fields_ = (
        *((name, c_int32) for name in ("rows", "sequences", "outputs", "block_size", "exchange")),
        *((name, c_void_p) for name in _ARRAYS),
    )

    @classmethod
    def of(cls, batch: Batch) -> "Step":
        counts = len(batch.tokens), len(batch.block_starts), len(batch.output_rows)
        addresses = (getattr(batch, name).buffer_info()[0] for name in _ARRAYS)
        return cls(*counts, batch.block_size, _EXCHANGES.index(batch.exchange), *addresses)


def _argument(value: Value) -> _Argument:
    if isinstance(value, ArrayTable):
        (address, length), width = value.values.buffer_info(), value.width
        kind = _TYPES.index(torch.int32 if value.values.typecode == "i" else torch.float64)
        return _Argument(address, length // width, 1, width, width, 0, kind)
    if not isinstance(value, Tensor):
        return _Argument(number=value or 0)
    shape, stride = value.shape, value.stride()
    if not value.is_cpu or len(shape) > 3 or (stride[-1] != 1 and shape[-1] > 1):
        raise ValueError(f"a kernel cannot take shape {shape} with strides {stride}")
    rows, row_stride = (shape[0], stride[0]) if len(shape) > 1 else (1, 0)
    parts, part_stride = (shape[1], stride[1]) if len(shape) > 2 else (1, 0)
    kind = _TYPES.index(value.dtype)
    return _Argument(value.data_ptr(), rows, parts, shape[-1], row_stride, part_stride, kind)


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(f"native kernel failed: {error.decode()}")


@functools.cache
def _open(instruction_set: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    for name, result, *arguments in (
        ("baton_program_new", c_void_p),
        ("baton_program_free", None, c_void_p),
        ("baton_program_add", c_char_p, c_void_p, c_char_p, c_void_p, c_size_t),
        ("baton_program_run", c_char_p, c_void_p, c_void_p, c_void_p),
        ("baton_call", c_char_p, c_void_p, c_char_p, c_void_p, c_size_t, c_void_p),
        ("baton_pool_new", c_void_p),
        ("baton_pool_free", None, c_void_p),
        ("baton_pool_resize", c_char_p, c_void_p, c_int, c_void_p, c_size_t, c_size_t),
        ("baton_cpu_runs", c_bool, c_char_p),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def usable_instruction_sets() -> list[str]:
    """Returns the instruction sets that were built and that this processor runs, best first."""
    return [name for name in _instruction_sets_here() if _open(name)]


def unbuilt_instruction_sets() -> list[str]:
    """Returns the instruction sets that this processor runs but whose build failed, best first."""
    return [name for name in _instruction_sets_here() if not _open(name)]


def _instruction_sets_here() -> list[str]:
    """The portable library examines the processor. Without it, no other set is known to run."""
    portable = _open("portable")
    return [
        name
        for name in INSTRUCTION_SETS
        if name == "portable" or (portable and portable.baton_cpu_runs(name.encode()))
    ]


class _ThreadPool:
    """Owns a `ThreadPool` of csrc/thread_pool.h."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._claims: list[object] = []  # memory that the pool's threads read while they live
        self.handle = handle = library.baton_pool_new()
        # The finalizer holds the claims. It is skipped at exit, when a step may still be running.
        finalizer = weakref.finalize(self, lambda _: library.baton_pool_free(handle), self._claims)
        finalizer.atexit = False

    def resize(self, threads: int, share: CoreShare | None) -> None:
        claims, count, index = None, 0, 0
        if share:
            count, index = len(share.table.claims), share.index
            claims = (c_int32 * count).from_buffer(share.table.claims)
        _check(self._library.baton_pool_resize(self.handle, threads, claims, count, index))
        self._claims[:] = [claims]


class KernelCalls:
    """A list of kernel calls that runs as one call from Python. It holds only addresses, so the
    caller must keep the tensors alive."""

    def __init__(self, library: ctypes.CDLL, pool: _ThreadPool) -> None:
        self._library = library
        self._pool = pool
        self._handle = library.baton_program_new()
        weakref.finalize(self, library.baton_program_free, self._handle).atexit = False

    def add(self, kernel: str, *values: Value) -> None:
        arguments = (_Argument * len(values))(*map(_argument, values))
        _check(
            self._library.baton_program_add(self._handle, kernel.encode(), arguments, len(values))
        )

    def run(self, step: Step) -> None:
        _check(self._library.baton_program_run(self._pool.handle, self._handle, ctypes.byref(step)))


class Library:
    """The kernels of one instruction set, with a thread pool that no other `Library` uses."""

    def __init__(self, instruction_set: str) -> None:
        library = _open(instruction_set)
        assert library is not None, f"{instruction_set} was not built"
        self._library = library
        self._pool = _ThreadPool(library)
        self.tuning = UNMEASURED  # for the products that are recorded from now on

    def set_threads(self, threads: int, share: CoreShare | None = None) -> None:
        """Resizes the pool. Its threads stop now, and new ones start with the next kernel."""
        self._pool.resize(threads, share)

    def new_calls(self) -> KernelCalls:
        return KernelCalls(self._library, self._pool)

    def call(self, kernel: str, rows: int, *values: Value) -> None:
        """Runs one kernel now, on `rows` rows."""
        arguments, step = (_Argument * len(values))(*map(_argument, values)), Step(rows)
        _check(
            self._library.baton_call(
                self._pool.handle, kernel.encode(), arguments, len(values), ctypes.byref(step)
            )
        )
