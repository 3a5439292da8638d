"""Times one MoE layer with real shapes and random weights, as a percentage of its roofline."""

import argparse
import sys
import time

import torch

from baton.shared.layers.linear import JoinedLinear
from baton.shared.layers.moe import Experts, MoE, Router
from baton.shared.machine import usable_cores
from baton.shared.models.packed_cache import cache_folder
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4
from baton.shared.ops.interface import Backend, Matrices, MatrixFormat, RoutingRule
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.selection import select_backend
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from benchmarks.figures import spread
from benchmarks.limits import Limits, binding

SHAPES = {"DeepSeek-V3, 32 experts": (7168, 2048, 32), "Qwen3-30B-A3B": (2048, 768, 128)}
ENCODINGS = {"w4a8": FittedInt4(), "int8": Int8.rotating(256), "bf16": Floats(torch.bfloat16)}
CHOSEN, TOKENS = 8, (1, 16, 512)


def random_matrices(backend: Backend, form: MatrixFormat, count: int) -> Matrices:
    """Returns `count` copies of one random matrix, each in memory of its own."""
    matrix = torch.randn(form.rows, form.inputs) / form.inputs**0.5
    parts = backend.pack(backend.encode(matrix, form.encoding), form)
    return Matrices(form, [lazy_zeros(count, *p.shape, dtype=p.dtype).copy_(p) for p in parts])


def random_layer(backend: Backend, encoding: Encoding, hidden: int, inner: int, count: int) -> MoE:
    gate = random_matrices(backend, MatrixFormat(count, hidden, Floats(torch.float32)), 1)
    gate_up = random_matrices(backend, MatrixFormat(inner, hidden, encoding, gated=True), count)
    down = random_matrices(backend, MatrixFormat(hidden, inner, encoding), count)
    expert_map = ExpertMap(RankInfo(ParallelLayout()), count, backend.device)
    return MoE(
        Router(gate, RoutingRule(CHOSEN)), Experts(JoinedLinear([gate_up], True), down, expert_map)
    )


def shares(backend: Backend, layer: MoE, tokens: int, limits: Limits, rounds: int) -> list[float]:
    """Returns each round's percentage of the roofline. Each round has new inputs, so that it reads
    experts which are not in the processor's caches."""
    x, loads = torch.empty(tokens, layer.router.gate.format.inputs), layer.experts.expert_map.loads
    program = backend.prepare(lambda ops: layer(ops, x, 1, x), {}, tokens)
    batch, results = Batch.of_states(x), []
    for _ in range(1 + rounds):
        x.normal_()
        loads.zero_()
        start = time.perf_counter()
        program(batch)
        seconds, used = time.perf_counter() - start, int(loads.count_nonzero())
        matrices = *layer.experts.gate_up.parts, layer.experts.down
        parts = (limits.product(each, tokens * CHOSEN, used) for each in matrices)
        results.append(100 * binding(limits.product(layer.router.gate, tokens), *parts) / seconds)
    return results[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, backend = parser.parse_args().rounds, select_backend("cpu", "auto")
    backend.set_threads(usable_cores())
    backend.tune(cache_folder())
    torch.set_num_threads(backend.torch_threads)
    limits = Limits.measure().best(Limits.measure())
    print("| Layer | Weights | " + " | ".join(f"{count}, %" for count in TOKENS) + " |")
    print("| --- " * (2 + len(TOKENS)) + "|")
    for name, shape in SHAPES.items():
        for precision, encoding in ENCODINGS.items():
            layer = random_layer(backend, encoding, *shape)
            print(limits := limits.best(Limits.measure()), file=sys.stderr)
            cells = (spread(shares(backend, layer, count, limits, rounds), 0) for count in TOKENS)
            print(f"| {name} | {precision} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
