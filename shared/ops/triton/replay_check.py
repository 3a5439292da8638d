"""Checks that captured steps work on this machine. The probe has no decode step."""

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Backend, Ops


def replays_rightly(backend: Backend) -> bool:
    """Runs three decode steps of one extent, so that the last two are replays."""
    table = torch.arange(32 * 16.0).view(32, 16)
    placed = table.to(backend.device)

    def forward(ops: Ops) -> Tensor:
        x = ops.keep_outputs(ops.embed(placed, 1.0))
        return ops.add(x, x)

    program = backend.prepare(forward, {}, 4)
    for tokens in [1, 2, 3], [9, 7, 5, 3], [30, 20, 10]:
        batch = Batch(16, decodes=len(tokens))
        for token in tokens:
            batch.add([token], 0, [0], outputs=1)
        if not program(batch).cpu().equal(2 * table[tokens]):
            return False
    return True
