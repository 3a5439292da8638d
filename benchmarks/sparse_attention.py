"""One decode step of one attention layer with DeepSeek-V3.2's real shapes, in bf16."""

import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from baton.runtime.policy import INDEXERS
from baton.shared.layers.context import PassContext
from baton.shared.layers.latent import KeySelector, LatentAttention
from baton.shared.models.loader import Model, ModelPlan
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Forward
from baton.shared.options import ModelOptions
from benchmarks.limits import Limits
from tests.support.models import REAL_LAYERS
from tests.support.tiny import make_tiny

CONTEXTS, BLOCK, ROUNDS = (4096, 32_768, 102_400), 64, 15
HEADS, KEY, VALUE, INDEX_HEADS, INDEX_KEY, PICKS = 128, 576, 512, 64, 128, 2048


def measure(model: Model, context: int) -> dict[str, float]:
    """Returns the median seconds of each part of the layer. The parts take turns."""
    decoder, layer = model.decoder, model.decoder.layers[0]
    attention = layer.attention
    assert isinstance(attention, LatentAttention) and isinstance(attention.selector, KeySelector)
    latent, keys = attention.cache, attention.selector.cache
    caches = {
        spec: model.backend.new_cache(spec, context, torch.bfloat16) for spec in (latent, keys)
    }
    for cache in caches.values():
        cache.storage.normal_()
    batch = Batch(BLOCK, decodes=1, indexers=INDEXERS)
    batch.add([0], context - 1, torch.randperm(context // BLOCK).tolist(), outputs=1)
    x, q = torch.randn(1, decoder.head.inputs), torch.randn(1, HEADS, KEY)
    index_q, weights = torch.randn(1, INDEX_HEADS, INDEX_KEY), torch.randn(1, INDEX_HEADS)
    picks = torch.randperm(context)[:PICKS].sort().values.int()[None]
    dense = replace(layer, attention=replace(attention, selector=None))
    parts: dict[str, Forward] = {
        "indexer": lambda ops: ops.select_keys(index_q, weights, keys, PICKS),
        "sparse": lambda ops: ops.latent_attention(q, latent, VALUE, attention.scale, picks),
        "dense": lambda ops: ops.latent_attention(q, latent, VALUE, attention.scale, None),
        "sparse layer": lambda ops: layer.attend(ops, x, PassContext(decoder.rope.angles(ops)), 1),
        "dense layer": lambda ops: dense.attend(ops, x, PassContext(decoder.rope.angles(ops)), 1),
    }
    programs = {name: model.backend.prepare(part, caches, 1) for name, part in parts.items()}
    seconds: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(ROUNDS):
        for name, program in programs.items():
            start = time.perf_counter()
            program(batch)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def row(context: int, seconds: dict[str, float], bandwidth: float, rate: float) -> str:
    def cell(name: str, keys: int, width: int, products: int) -> str:
        least = max(2 * keys * width / bandwidth, 2 * keys * products / rate)
        return f"{1000 * seconds[name]:.1f} ({least / seconds[name]:.0%})"

    cells = [
        f"{context:,}",
        cell("indexer", context, INDEX_KEY, INDEX_HEADS * INDEX_KEY),
        cell("sparse", PICKS, KEY, HEADS * (KEY + VALUE)),
        cell("dense", context, KEY, HEADS * (KEY + VALUE)),
        f"{seconds['dense'] / (seconds['indexer'] + seconds['sparse']):.1f}",
        f"{1000 * seconds['sparse layer']:.1f} / {1000 * seconds['dense layer']:.1f}",
        " / ".join(f"{context * size / 1e6:.2f}" for size in (2 * KEY, 2 * INDEX_KEY, 4)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BATON_CACHE_DIR"] = folder
        make_tiny(
            "deepseek_v32",
            Path(folder),
            **REAL_LAYERS["deepseek_v32"] | {"first_k_dense_replace": 1},
        )
        model = ModelPlan(ModelOptions(folder, "bfloat16")).load()
        torch.set_num_threads(model.backend.torch_threads)
        print(f"{(limits := Limits.measure())}\n")
        print("| Context | Indexer | Sparse | Dense | Ratio | Layer, sparse / dense ", end="")
        print("| MB: latent / index keys / scores |\n" + "| --- " * 7 + "|")
        for context in CONTEXTS:
            print(row(context, measure(model, context), limits.read, limits.bf16), flush=True)


if __name__ == "__main__":
    main()
