"""Helpers that run single operations on a back end."""

import platform
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from baton.shared.ops import int8_rows
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Matrices
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import INSTRUCTION_SETS
from baton.shared.ops.native.tuning import OPPOSITE, UNMEASURED
from baton.shared.ops.pytorch.backend import TorchBackend

REFERENCE = TorchBackend(torch.device("cpu"))
SHORT_TURNS = replace(OPPOSITE, streams=4)  # With one stream there are no turns.
TUNINGS = UNMEASURED, OPPOSITE, SHORT_TURNS, replace(UNMEASURED, shared_stretches=True)

# The system says what the processor can run, so that kernels which failed to build are not skipped.
_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
_NEEDED = {
    "portable": set(),
    "avx2": {"avx2", "fma"},
    "avxvnni": {"avx2", "fma", "avx_vnni"},
    "avx512vnni": {"avx512bw", "avx512vl", "avx512dq", "avx512_vnni"},
    "avx512": {"avx512bw", "avx512vl", "avx512dq", "avx512_vnni", "avx512_bf16"},
    "dotprod": {"asimddp"},
    "i8mm": {"asimddp", "i8mm"},
}
_ARM = {"dotprod", "i8mm"}
_OF_OTHER_MACHINES = set(_NEEDED) - _ARM - {"portable"} if platform.machine() == "aarch64" else _ARM
KERNELS = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(bool(_NEEDED[name] - _FLAGS), reason=f"this CPU lacks {name}"),
    )
    for name in INSTRUCTION_SETS
    if name not in _OF_OTHER_MACHINES
]


@pytest.fixture(params=KERNELS)
def native(request):
    torch.manual_seed(0)
    backend = NativeBackend(request.param)
    backend.set_threads(3)
    return backend


def packed(backend, stack, form, **extras):
    """Packs a stack of matrices, each of which is floats or is encoded already."""
    encoded = (backend.encode(m, form.encoding) if torch.is_tensor(m) else m for m in stack)
    parts = zip(*(backend.pack(each, form) for each in encoded), strict=True)
    return Matrices(form, [torch.stack(part) for part in parts], **extras)


def as_stored(rows, spec, dtype):
    return int8_rows.encode(rows, spec) if dtype == torch.int8 else rows.to(dtype)


def run(backend, forward, rows, caches=None):
    """Runs `forward` once and returns its result. `rows` is a batch, or a number of rows."""
    batch = rows
    if isinstance(rows, int):
        batch = Batch(block_size=rows)
        batch.add([0] * rows, 0, [0], rows)
    return backend.prepare(forward, caches or {}, len(batch.tokens))(batch).clone()


def embedded(backend, table, tokens):
    """Returns twice the rows of an embedding table."""
    batch = Batch(block_size=len(tokens))
    batch.add(tokens, 0, [0], len(tokens))
    return run(backend, lambda ops: ops.embed(table, 2.0), batch)
