"""Helpers that run single operations on a back end."""

import pytest
import torch

from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Matrices
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import INSTRUCTION_SETS, usable_instruction_sets
from baton.shared.ops.pytorch.backend import TorchBackend

REFERENCE = TorchBackend(torch.device("cpu"))

KERNELS = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(
            name != "portable" and name not in usable_instruction_sets(),
            reason=f"this processor lacks {name}",
        ),
    )
    for name in INSTRUCTION_SETS
]


@pytest.fixture(params=KERNELS)
def native(request):
    torch.manual_seed(0)
    backend = NativeBackend(request.param)
    backend.set_threads(3)
    return backend


def packed(backend, stack, form):
    parts = zip(*(backend.pack(matrix, form) for matrix in stack), strict=True)
    return Matrices(form, *map(torch.stack, parts))


def run(backend, forward, rows, caches=None):
    """Runs `forward` once and returns its result. `rows` is a batch, or a number of rows."""
    batch = rows
    if isinstance(rows, int):
        batch = Batch(block_size=rows)
        batch.add([0] * rows, 0, [0], rows)
    return backend.prepare(forward, caches or {}, len(batch.tokens))(batch).clone()
