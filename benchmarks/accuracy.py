"""KL divergence and top-1 agreement against transformers in fp32, for Baton and for llama.cpp."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from baton.cli.up import DEFAULT_MODEL
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.batch import Batch, WindowBlocks
from baton.shared.options import ModelOptions
from benchmarks import peer

PRECISIONS = {"bf16": None, "w8a8": "w8a8", "w4a8": "w4a8"}
LENGTH = 512
SCORED = slice(LENGTH // 2, LENGTH - 1)  # the positions that llama-perplexity saves


def default_text() -> str:
    """Returns the opening of each long section of Python's language reference."""
    return "\n".join(text[:2000] for _, text in sorted(topics.items()) if len(text) > 2000)


@torch.inference_mode()
def reference_logprobs(name: str, tokens: Tensor) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return torch.stack([model(piece[None]).logits[0, SCORED].log_softmax(-1) for piece in tokens])


def baton_logprobs(plan: ModelPlan, tokens: Tensor) -> Iterator[Tensor]:
    model = plan.load()
    backend, decoder = model.backend, model.decoder
    caches = {
        spec: backend.new_cache(spec, LENGTH, model.precision.cache_dtype)
        for spec in decoder.caches
    }
    logits = backend.prepare(decoder.logits, caches, LENGTH)
    for piece in tokens:
        batch = Batch(block_size=LENGTH)
        batch.add(piece.tolist(), start=0, blocks=[0], outputs=LENGTH, window=WindowBlocks(0, [0]))
        yield logits(batch)[SCORED].log_softmax(-1)


def report(name: str, size: int, reference: Tensor, measured: Iterator[Tensor]) -> None:
    """Prints one row of the table."""
    divergences, agreements = [], []
    for expected, got in zip(reference, measured, strict=True):
        divergences.append((expected.exp() * (expected - got)).sum(-1))
        agreements.append(expected.argmax(-1) == got.argmax(-1))
    kl, same = torch.cat(divergences), torch.cat(agreements).float().mean()
    error = kl.std() / len(kl) ** 0.5
    cells = f"{size / 1e6:,.0f} | {kl.mean():.5f} ± {error:.5f} | {kl.median():.5f} | {same:.1%}"
    print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--text", type=Path, help="(default: from Python's language reference)")
    add("--pieces", type=int, default=16, help=f"of {LENGTH} tokens each")
    add("--files", nargs="+", default=["Q8_0", "Q4_K_M", "IQ4_XS"], help="llama-quantize's types")
    add("--precisions", nargs="*", default=list(PRECISIONS), choices=PRECISIONS)
    add("--caches", nargs="+", default=["bfloat16", "int8"], help="values of --kv-cache-dtype")
    arguments = parser.parse_args()
    files = {kind: peer.gguf_file(arguments, arguments.model, kind) for kind in arguments.files}
    theirs = {}
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(arguments.text.read_text() if arguments.text else default_text())
        for kind, file in files.items():
            llama = peer.peers(arguments, file)[0]
            tokens, theirs[kind] = llama.logprobs(text, LENGTH, arguments.pieces)
    reference = reference_logprobs(arguments.model, tokens)

    def ours(name: str, model: str, quantization: str | None = None) -> None:
        for cache in arguments.caches:
            plan = ModelPlan(ModelOptions(model, "bfloat16", quantization, cache_dtype=cache))
            measured = baton_logprobs(plan, tokens)
            report(f"Baton, {name}, cache in {cache}", plan.weight_bytes, reference, measured)

    print(f"{reference.shape[0] * reference.shape[1]} positions\n")
    print("| Weights | MB | Mean KL | Median KL | Same top token |\n" + "| --- " * 5 + "|")
    for name in arguments.precisions:
        ours(name, arguments.model, PRECISIONS[name])
    for kind, file in files.items():
        ours(kind, str(file))
        report(f"llama.cpp, {kind}", file.stat().st_size, reference, iter(theirs[kind]))


if __name__ == "__main__":
    main()
