"""Checks on this machine what the probe cannot: captured steps, and the bits of sums in bf16."""

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import Backend, CacheSpec, MatrixFormat, Ops
from baton.shared.ops.probe.matrices import random_matrices
from baton.shared.ops.probe.trial import Trial
from baton.shared.ops.triton.launch import Launcher
from baton.shared.ops.triton.program import TritonProgram
from baton.shared.parallel.communicators import SINGLE_RANK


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


def replays_prompts_rightly(backend: Backend) -> bool:
    """Runs three steps with prompts of one extent, so that they are launched, captured and
    replayed. Each ends with the same prompt."""
    trial, spec = Trial(backend, "prompts"), CacheSpec(1, 128)
    table, cache = trial.floats(32, 384), backend.new_cache(spec, 64, torch.bfloat16)

    def forward(ops: Ops) -> Tensor:
        q, k, v = ops.embed(table, 1.0).unflatten(1, (6, 64)).split([4, 1, 1], 1)
        return ops.keep_outputs(ops.attention(q, k, v, spec, 0.1).flatten(1))

    program, results = backend.prepare(forward, {spec: cache}, 24), []
    for lengths in [9, 13], [4, 13], [1, 7, 13]:
        batch = Batch(16)
        for block, length in enumerate(lengths):
            batch.add(range(length), 0, [block], outputs=1)
        results.append(program(batch)[-1].clone())
    return all(results[0].equal(each) for each in results[1:])


def is_batch_invariant(backend: Backend) -> bool:
    """Whether a product and an attention in bf16 give a row the same bits in steps of three sizes.
    Their tiles differ, and nobody promises that tensor cores then sum alike."""
    trial, spec, length = Trial(backend, "batches"), CacheSpec(1, 128), 272
    weight = random_matrices(trial, MatrixFormat(256, 128, Floats(torch.bfloat16)))
    cache, x = backend.new_cache(spec, length, torch.bfloat16), trial.floats(length, 128)
    cache.write(torch.arange(length).int(), trial.cpu_floats(length, 1, 128).bfloat16())

    def last_row(rows: int, launcher: Launcher) -> Tensor:
        def forward(ops: Ops) -> Tensor:
            q = ops.linear(x[-rows:], weight)
            heads = ops.attention(q.unflatten(1, (4, 64)), None, None, spec, 0.1)
            return ops.concat(q, heads.flatten(1))

        batch = Batch(16)
        batch.add([0] * rows, length - rows, range(length // 16), rows)
        program = TritonProgram(forward, {spec: cache}, rows, SINGLE_RANK, launcher)
        return program(batch)[-1]

    usual, as_if_busy = Launcher(backend.device), Launcher(backend.device, enough_programs=0)
    alone = last_row(1, usual)
    return alone.equal(last_row(20, usual)) and alone.equal(last_row(100, as_if_busy))
