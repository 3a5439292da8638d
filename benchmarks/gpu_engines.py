"""Times one engine on a Qwen3-MoE of random weights, for gpu.py. It prints JSON for each load.

A step is the forward pass and a greedy choice of tokens, without the scheduler or a server.
"""

import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.embedding import Embedding
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.moe import Experts, MoE, Router
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.models.precision import DENSE_GROUP, EXPERT_GROUP
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops import int8_rows
from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.interface import Backend, CacheSpec, Draw, Matrices, MatrixFormat, RoutingRule
from baton.shared.ops.selection import select_backend
from baton.shared.parallel.layout import RankGroup, RankInfo

_BLOCK = 16


class Shape(NamedTuple):
    """By default, that of Qwen3-30B-A3B."""

    layers: int = 48
    hidden: int = 2048
    heads: int = 32
    kv_heads: int = 4
    dim: int = 128
    experts: int = 128
    chosen: int = 8
    inner: int = 768
    vocabulary: int = 151_936
    streams: int = 64
    context: int = 1024  # of a decoding stream
    prompt: int = 4096

    @property
    def loads(self) -> dict[str, tuple[int, int, int]]:
        """For each, its sequences, and their cached and new tokens."""
        return {
            "decode, 1 stream": (1, self.context - 1, 1),
            f"decode, {self.streams} streams": (self.streams, self.context - 1, 1),
            f"prefill of {self.prompt}": (1, 0, self.prompt),
        }


def seconds_of(step: Callable[[], object], device: str, warm_ups: int = 1) -> float:
    """Returns the median of up to 20 runs. A slow step gets fewer."""
    times: list[float] = []
    while len(times) <= warm_ups or (len(times) < warm_ups + 20 and sum(times[warm_ups:]) < 1):
        start = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def random_decoder(backend: Backend, shape: Shape, in_integers: bool) -> Decoder:
    """Matrices of one shape have the same values in memory of their own, except for routers."""
    device, hidden, dim, alone = backend.device, shape.hidden, shape.dim, RankGroup()

    def packed(form: MatrixFormat) -> list[torch.Tensor]:
        matrix = torch.randn(form.rows, form.inputs) / form.inputs**0.5
        return [
            part.to(device) for part in backend.pack(backend.encode(matrix, form.encoding), form)
        ]

    known = functools.cache(packed)

    def matrices(outputs: int, inputs: int, count: int = 1, gated: bool = False) -> Matrices:
        group = EXPERT_GROUP if count > 1 else DENSE_GROUP
        encoding = Int8.rotating(inputs, group) if in_integers else Floats(torch.bfloat16)
        run = 128 if outputs == shape.vocabulary else outputs
        parts = known(MatrixFormat(run, inputs, encoding, gated))
        stack = [part.repeat(count, outputs // run, 1) for part in parts]
        return Matrices(MatrixFormat(outputs, inputs, encoding, gated), stack)

    def norm(width: int) -> Norm:
        return Norm(torch.ones(width, device=device), 1e-6)

    def layer() -> Layer:
        widths = [heads * dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        attention = GroupedAttention(
            JoinedLinear([matrices(sum(widths), hidden)], gated=False),
            widths,
            SplitLinear(matrices(hidden, widths[0]), alone, hidden),
            shape.heads,
            CacheSpec(shape.kv_heads, 2 * dim),
            dim**-0.5,
            [norm(dim), norm(dim)],
        )
        experts = Experts(
            JoinedLinear([matrices(shape.inner, hidden, shape.experts, gated=True)], gated=True),
            matrices(hidden, shape.inner, shape.experts),
            ExpertMap(RankInfo(), shape.experts, device),
        )
        form = MatrixFormat(shape.experts, hidden, Floats(torch.float32))
        router = Router(Matrices(form, [packed(form)[0][None]]), RoutingRule(shape.chosen))
        return Layer(norm(hidden), attention, norm(hidden), MoE(router, experts))

    table = torch.randn(shape.vocabulary, hidden, dtype=torch.bfloat16, device=device)
    return Decoder(
        Embedding(table, alone, hidden),
        Rope(1e6 ** -(torch.arange(0, dim, 2) / dim)),
        [layer() for _ in range(shape.layers)],
        norm(hidden),
        SplitLinear(matrices(shape.vocabulary, hidden), alone, shape.vocabulary),
    )


def least_work(decoder: Decoder, batch: Batch, dtype: torch.dtype) -> dict[str, float]:
    """Returns the last step's least bytes and operations, given its experts' loads."""
    size, products = decoder.head.shard.format.size, 0
    products += len(batch.output_rows) * decoder.head.outputs * decoder.head.inputs
    keys = sum(batch.positions[end - 1] + 1 for end in batch.row_starts[1:])
    pairs = sum(batch.positions) + len(batch.tokens)
    for layer in decoder.layers:
        attention, moe = layer.attention, layer.feed_forward
        loads, spec = moe.experts.expert_map.loads, attention.cache
        used, choices = int(loads.count_nonzero()), int(loads.sum())
        for weights, matrices, rows in (
            (attention.qkv.parts[0], 1, len(batch.tokens)),
            (attention.output.shard, 1, len(batch.tokens)),
            (moe.router.gate, 1, choices // moe.router.rule.chosen),
            (moe.experts.gate_up.parts[0], used, choices),
            (moe.experts.down, used, choices),
        ):
            size += matrices * weights.format.size
            products += rows * weights.format.rows * weights.format.inputs
        size += keys * spec.heads * spec.stored_width(dtype) * dtype.itemsize
        products += pairs * attention.heads * spec.width
    return {"bytes": size, "operations": 2 * products}


def time_baton(kernels: str, precision: str, shape: Shape, device: str) -> None:
    backend = select_backend(device, kernels)
    dtype = torch.int8 if precision == "int8" else torch.bfloat16
    decoder = random_decoder(backend, shape, dtype == torch.int8)
    slots, spec = max(shape.streams * shape.context, shape.prompt), decoder.caches[0]
    rows = torch.randn(slots, spec.heads, spec.width)
    rows = int8_rows.encode(rows, spec) if dtype == torch.int8 else rows.to(dtype)
    caches = {each: backend.new_cache(each, slots, dtype) for each in decoder.caches}
    for cache in caches.values():
        cache.write(torch.arange(slots, dtype=torch.int32), rows)
    program = backend.prepare(decoder.logits, caches, max(shape.prompt, shape.streams))

    def step(batch: Batch) -> None:
        backend.sample(program(batch), [Draw(0, 0, 1, 0, 0)] * len(batch.output_rows))

    for load, (sequences, cached, new) in shape.loads.items():
        batch = Batch(_BLOCK, decodes=sequences if cached else 0)
        blocks = math.ceil((cached + new) / _BLOCK)
        for number in range(sequences):
            tokens = torch.randint(shape.vocabulary, (new,)).tolist()
            batch.add(tokens, cached, range(number * blocks, (number + 1) * blocks), outputs=1)
        for experts in decoder.experts:
            experts.expert_map.loads.zero_()
        assert program(batch).isfinite().all(), "the logits are not numbers"
        work = least_work(decoder, batch, dtype)
        seconds = seconds_of(functools.partial(step, batch), device, warm_ups=0)
        print(json.dumps({"load": load, "seconds": seconds} | work), flush=True)


@torch.no_grad()
def time_transformers(mode: str, shape: Shape, device: str) -> None:
    """In the mode `compiled`, it decodes with a static cache under torch.compile's CUDA graphs."""
    from transformers import AutoModelForCausalLM, DynamicCache, Qwen3MoeConfig, StaticCache

    config = Qwen3MoeConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.dim,
        num_experts=shape.experts,
        num_experts_per_tok=shape.chosen,
        moe_intermediate_size=shape.inner,
        norm_topk_prob=True,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()  # Otherwise all tokens choose the same experts.
    forward, compiles = model, mode == "compiled"
    if compiles:
        options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}
        forward = torch.compile(model, dynamic=False, **options)

    def step(tokens: torch.Tensor, cache: object) -> None:
        output = forward(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        output.logits.argmax(-1).tolist()

    for load, (sequences, cached, new) in shape.loads.items():
        if compiles and not cached:
            continue
        model.set_experts_implementation("batched_mm" if sequences * new == 1 else "grouped_mm")
        cache = None
        if cached:
            cache = StaticCache(config, cached + 32) if compiles else DynamicCache(config=config)
            size = sequences, shape.kv_heads, cached, shape.dim
            keys = torch.randn(size, dtype=torch.bfloat16, device=device)
            for number in range(shape.layers):
                cache.update(keys, keys, number)
        tokens = torch.randint(shape.vocabulary, (sequences, new), device=device)
        seconds = seconds_of(functools.partial(step, tokens, cache), device, 3 if compiles else 1)
        print(json.dumps({"load": load, "seconds": seconds}), flush=True)


def main() -> None:
    engine, variant, device, *sizes = sys.argv[1:]
    torch.manual_seed(0)
    if engine == "transformers":
        time_transformers(variant, Shape(*map(int, sizes)), device)
    else:
        time_baton(engine, variant, Shape(*map(int, sizes)), device)


if __name__ == "__main__":
    main()
