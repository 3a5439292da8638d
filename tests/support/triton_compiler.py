"""Compiles the Triton kernels for a GPU that is not there, at the shapes of real models.

Usage: python -m tests.support.triton_compiler CAPABILITY [--all] [NAME ...]

The back end's own operations make the launches, on tensors that have no memory. It prints a line
of JSON for each kernel that it compiles. $TRITON_INTERPRET must not be set.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.shared.ops.batch import Batch, StateSegment, WindowBlocks
from baton.shared.ops.encodings.codes import Codes, Factor, Table
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4, RoundedInt8
from baton.shared.ops.interface import (
    GELU,
    CacheSpec,
    Draw,
    Matrices,
    MatrixFormat,
    RoutingRule,
    Scoring,
    StateSpec,
    StreamRule,
)
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetShape, DeltaNetWeights
from baton.shared.ops.triton import packing, sampling
from baton.shared.ops.triton.cache import TritonCache
from baton.shared.ops.triton.launch import Launcher
from baton.shared.ops.triton.program import TritonProgram
from baton.shared.parallel.communicators import SINGLE_RANK

META = torch.device("meta")
BF16, FP32, INT8 = torch.bfloat16, torch.float32, torch.int8
_HALF, _BYTE = Factor(torch.float16, 32), Factor(torch.uint8, 32)
_TWO_LEVELS = Factor(torch.float16, 256), _BYTE
_NVFP4 = Factor(torch.float8_e4m3fn, 16), Factor(FP32, 4096, divisor=True)
ENCODINGS = {
    "bf16": Floats(BF16),
    "w8a8": Int8(256, rotated=True),
    "w4a8": FittedInt4(),
    "MXFP4": Codes(4, 32, (Factor(torch.float8_e8m0fnu, 32),), table=Table.E2M1),
    "fp16": Floats(torch.float16),
    "fp32": Floats(FP32),
    "w8a8 in groups of 64": Int8(64, rotated=True),
    "int8 by rows": Int8(2048, rotated=False),
    "AWQ": Codes(4, 32, (Factor(BF16, 128),), (Factor(BF16, 128), Factor(INT8, 128))),
    "Q5_K": Codes(5, 32, _TWO_LEVELS, _TWO_LEVELS),
    "Q6_K": Codes(6, 16, (Factor(torch.float16, 256), Factor(INT8, 16))),
    "Q8_0": Codes(8, 32, (_HALF,)),
    "IQ4_NL": Codes(4, 32, (_HALF,), table=Table.IQ4),
    "NVFP4": Codes(4, 16, _NVFP4, table=Table.E2M1),
}
# The new tokens of each sequence, which end at position 4,096.
STEPS = {"one stream": [1], "64 streams": [1] * 64, "a chunk": [512], "a prompt": [4096]}


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device=META)


class Caches(dict):
    def new(self, spec, dtype):
        self[spec] = TritonCache(spec, 1 << 20, dtype, META)
        return spec


def matrices(outputs, inputs, encoding, count=1, gated=False):
    form = MatrixFormat(outputs, inputs, encoding, gated)
    if isinstance(encoding, Codes):
        factors = [empty(form.rows, f.count(inputs), dtype=f.dtype) for f in encoding.factors]
        parts = [empty(form.rows, inputs, dtype=torch.uint8), *factors]
    elif isinstance(encoding, Int8):
        parts = [empty(form.rows, inputs, dtype=INT8), empty(form.rows, inputs // encoding.group)]
    else:
        parts = [empty(form.rows, inputs, dtype=encoding.dtype)]
    packed = packing.pack(parts, form)
    return Matrices(form, [empty(count, *each.shape, dtype=each.dtype) for each in packed])


def experts(encoding, ops, rows, _):
    weights, choices = matrices(768, 2048, encoding, 128, True), empty(rows, 8, dtype=torch.int32)
    return ops.grouped_linear(empty(rows, 2048), weights, choices)


def dense(encoding, ops, rows, _):
    return ops.linear(empty(rows, 2048), matrices(5120, 2048, encoding), 1.0, empty(rows, 5120))


def grouped(heads, kv_heads, dim, window, dtype, ops, rows, caches):
    """The norm also rotates and rounds, and so does the attention for the product after it."""
    spec = caches.new(CacheSpec(kv_heads, 2 * dim, window=window), dtype)
    q, k = (
        ops.norm(empty(rows, heads, dim), empty(dim), None, 1e-6, False),
        empty(rows, kv_heads, dim),
    )
    ops.rotate(q, empty(rows, dim))
    y = ops.attention(q, k, k, spec, dim**-0.5, empty(heads) if window else None)
    encoding = ENCODINGS["bf16" if dtype == BF16 else "w8a8 in groups of 64"]
    return ops.linear(y.flatten(1), matrices(2048, heads * dim, encoding))


def latent(is_sparse, dtype, ops, rows, caches):
    spec, picks = caches.new(CacheSpec(1, 576, True, tail=64), dtype), None
    ops.store(empty(rows, 576), spec)
    if is_sparse:
        index = caches.new(CacheSpec(1, 128, True), dtype)
        picks = ops.select_keys(empty(rows, 64, 128), empty(rows, 64), index, 2048)
    return ops.latent_attention(empty(rows, 128, 576), spec, 512, 0.1, picks)


def compressed(dtype, ops, rows, caches):
    near = caches.new(CacheSpec(1, 512, True, window=128), dtype)
    far = caches.new(CacheSpec(1, 128, True, rate=4), dtype)
    index = caches.new(CacheSpec(1, 32, True, rate=4), dtype)
    picks = ops.select_keys(empty(rows, 64, 128), empty(rows, 64), index, 512)
    return ops.latent_attention(empty(rows, 64, 512), far, 512, 0.1, picks, near, empty(64))


def delta_net(ops, rows, caches):
    shape = DeltaNetShape(128, 128, 2, 4)
    state = StateSpec(caches.new(CacheSpec(16, shape.state_size, True), FP32), 0, 1)
    x = DeltaNetInputs(*(empty(rows, 16, width) for width in (128, 128, 256, 2, 2)))
    return ops.delta_net(x, DeltaNetWeights(empty(16, 4, 512), empty(32), empty(32)), state)


def light(ops, rows, caches):
    x, heads = ops.embed(empty(151936, 2048, dtype=BF16), 1.0), empty(rows, 32, 128)
    ops.embed(matrices(151936, 2048, RoundedInt8()), 1.0)
    ops.rotate(heads, ops.rotary_angles(empty(64), 1.0))
    ops.soft_cap(ops.add(ops.gate(x, x, GELU), ops.sigmoid_gate(x, x), empty(1)), 30.0)
    ops.norm(ops.concat(x, x), empty(4096), empty(4096), 1e-6, True)
    router = replace(matrices(128, 2048, Floats(FP32)), order=empty(1, 2048, dtype=torch.int32))
    routing = ops.route(ops.linear(x, router), RoutingRule(8))
    for _ in range(2):  # Only the first count can join the router's launch.
        ops.count(routing.choices, empty(128, dtype=torch.int32))
    weights = ops.stream_weights(empty(rows, 24), empty(3), empty(24), StreamRule(4, 20, 1e-6))
    ops.mix_streams(empty(rows, 4, 2048), x, weights)
    pending = caches.new(CacheSpec(1, 2048, True, window=8, holds_keys=False), INT8)
    ops.pool_groups(pending, empty(4, 1024), 512)
    return ops.combine(empty(rows, 8, 2048), routing.weights, 1.0, x)


def routers(ops, rows, _):
    ops.route(empty(rows, 256), RoutingRule(8, True, Scoring.SIGMOID, 2.5, 8, 4, 2), empty(256))
    ops.route(empty(rows, 160), RoutingRule(6, normalized=False), gains=empty(160))
    rule = RoutingRule(6, True, Scoring.SQRT_SOFTPLUS)
    return ops.route(empty(rows, 384), rule, fixed=empty(rows, 6)).weights


def draws(ops, rows, _):
    logits = empty(rows, 151936)
    for draw in Draw(1, 0, 1, 0, 0.5), Draw(1, 20, 0.9, 0, 0.5):
        sampling.sample(ops._launch, logits, [draw] * rows)
    sampling.likeliest_tokens(ops._launch, logits[0], 0, 5)
    return logits


_ATTENTION = {
    "Qwen3's attention": partial(grouped, 32, 4, 128, 0),
    "gpt-oss's attention": partial(grouped, 64, 8, 64, 128),
    "Qwen3.5's attention": partial(grouped, 16, 2, 256, 0),
    "Gemma 4's attention": partial(grouped, 16, 2, 512, 0),
    "DeepSeek-V3's attention": partial(latent, False),
    "DeepSeek-V3.2's attention": partial(latent, True),
    "DeepSeek-V4's attention": compressed,
}
PASSES = {
    **{f"experts in {name}": partial(experts, each) for name, each in ENCODINGS.items()},
    **{f"a matrix in {name}": partial(dense, each) for name, each in ENCODINGS.items()},
    **{f"{name} in int8": partial(each, INT8) for name, each in _ATTENTION.items()},
    **{f"{name} in bf16": partial(each, BF16) for name, each in _ATTENTION.items()},
    "the delta net": delta_net,
    "light kernels": light,
    "routers": routers,
    "sampling": draws,
}
# Between them, these launch every kernel.
MAIN = [
    ("experts in bf16", "a prompt"),
    ("experts in w8a8", "64 streams"),
    ("experts in w8a8", "a prompt"),
    ("experts in w4a8", "one stream"),
    ("experts in MXFP4", "one stream"),
    ("a matrix in bf16", "one stream"),
    ("Qwen3's attention in bf16", "a prompt"),
    ("Qwen3's attention in int8", "a prompt"),
    ("DeepSeek-V3.2's attention in int8", "one stream"),
    ("DeepSeek-V4's attention in int8", "a prompt"),
    ("the delta net", "one stream"),
    ("light kernels", "one stream"),
    ("sampling", "one stream"),
]


def launches_of(name, step):
    batch, caches, launches, blocks = Batch(16), Caches(), [], list(range(256))
    for count in STEPS[step]:
        others = {"segments": [StateSegment(4096, 0, 0)], "window": WindowBlocks(0, blocks)}
        batch.add([0] * count, 4096 - count, blocks, 1, **others)
    launcher, rows = Launcher(META, launches.append), len(batch.tokens)
    TritonProgram(lambda ops: PASSES[name](ops, rows, caches), caches, rows, SINGLE_RANK, launcher)(
        batch
    )
    return launches


def report(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    instructions = set(re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]+)\s", ptx, re.MULTILINE))
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "awaits": "griddepcontrol.wait" in re.split(r"(?:st|atom|red)\.global|\bret;", ptx)[0],
        "products": sorted({i.split(".")[0] for i in instructions if re.match(r"(wg)?mma\.", i)}),
        "inexact": sorted(i for i in instructions if re.search(r"approx|ftz|div\.full|tf32", i)),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("--all", action="store_true", help="every pass at every size of step")
    parser.add_argument("names", nargs="*", help="only the passes whose names have one of these")
    given = parser.parse_intermixed_args()
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", given.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    seen = set()
    for name, step in [(name, step) for name in PASSES for step in STEPS] if given.all else MAIN:
        if given.names and not any(each in f"{name}, {step}" for each in given.names):
            continue
        for launch in launches_of(name, step):
            options = {"grid": launch.grid, "warmup": True} | launch.options
            compiled = launch.kernel.run(*launch.arguments, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                print(json.dumps({"pass": f"{name}, {step}"} | report(compiled)), flush=True)


if __name__ == "__main__":
    main()
