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
from baton.shared.ops.batch import Batch
from baton.shared.options import ModelOptions
from benchmarks import peer

LENGTH = 512
SCORED = slice(LENGTH // 2, LENGTH - 1)  # the positions that llama-perplexity saves


def default_text() -> str:
    """Returns the opening of each long section of Python's language reference."""
    return "\n".join(text[:2000] for _, text in sorted(topics.items()) if len(text) > 2000)


@torch.inference_mode()
def reference_logprobs(tokens: Tensor) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    return torch.stack([model(piece[None]).logits[0, SCORED].log_softmax(-1) for piece in tokens])


def baton_logprobs(tokens: Tensor, quantization: str | None) -> Iterator[Tensor]:
    model = ModelPlan(ModelOptions(DEFAULT_MODEL, "bfloat16", quantization)).load()
    backend, decoder = model.backend, model.decoder
    caches = {spec: backend.new_cache(spec, LENGTH, torch.bfloat16) for spec in decoder.caches}
    logits = backend.prepare(decoder.logits, caches, LENGTH)
    for piece in tokens:
        batch = Batch(block_size=LENGTH)
        batch.add(piece.tolist(), start=0, blocks=[0], outputs=LENGTH)
        yield logits(batch)[SCORED].log_softmax(-1)


def report(name: str, reference: Tensor, measured: Iterator[Tensor]) -> float:
    """Prints one row of the table, and returns its mean KL divergence."""
    divergences, agreements = [], []
    for expected, got in zip(reference, measured, strict=True):
        divergences.append((expected.exp() * (expected - got)).sum(-1))
        agreements.append(expected.argmax(-1) == got.argmax(-1))
    kl, same = torch.cat(divergences), torch.cat(agreements).float().mean()
    error = kl.std() / len(kl) ** 0.5
    print(
        f"| {name} | {kl.mean():.5f} ± {error:.5f} | {kl.median():.5f} | {same:.1%} |", flush=True
    )
    return float(kl.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    parser.add_argument("--text", type=Path, help="(default: from Python's language reference)")
    parser.add_argument("--pieces", type=int, default=16, help=f"of {LENGTH} tokens each")
    arguments = parser.parse_args()
    llama = peer.peers(arguments, DEFAULT_MODEL, quantized=True)[0]
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(arguments.text.read_text() if arguments.text else default_text())
        tokens, q8_logprobs = llama.logprobs(text, LENGTH, arguments.pieces)
    reference = reference_logprobs(tokens)
    print(f"{reference.shape[0] * reference.shape[1]} positions\n")
    print("| Weights | Mean KL | Median KL | Same top token |\n| --- | --- | --- | --- |")
    report("Baton bf16", reference, baton_logprobs(tokens, None))
    ours = report("Baton w8a8", reference, baton_logprobs(tokens, "w8a8"))
    theirs = report("llama.cpp Q8_0", reference, iter(q8_logprobs))
    print(f"\nw8a8's mean KL is {ours / theirs:.2f} times Q8_0's.")


if __name__ == "__main__":
    main()
