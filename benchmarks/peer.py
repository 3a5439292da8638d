"""A build of llama.cpp, or of a fork of it, run on the same weights as Baton."""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.shared.machine import usable_cores
from benchmarks import write_gguf


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--gguf-dir", type=Path, required=True, help="where its copies of the weights are kept")


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    gguf: Path

    @classmethod
    def of(cls, arguments: argparse.Namespace, model: str, quantized: bool) -> "LlamaCpp":
        """Converts the weights on first use."""
        arguments.gguf_dir.mkdir(parents=True, exist_ok=True)
        bf16, q8 = arguments.gguf_dir / "bf16.gguf", arguments.gguf_dir / "q8.gguf"
        if not bf16.exists():
            write_gguf.main(model, str(bf16))
        if quantized and not q8.exists():
            _run(arguments.llama_cpp / "llama-quantize", bf16, q8, "Q8_0")
        return cls(arguments.llama_cpp, q8 if quantized else bf16)

    def _run(self, program: str, *words: object) -> str:
        return _run(self.programs / program, "-m", self.gguf, "-t", usable_cores(), *words)

    def single_stream(self, prompt: int, generated: int, flash: bool) -> float:
        """Tokens a second, of a prompt or of generation: one of the two must be 0."""
        words = "-p", prompt, "-n", generated, "-fa", int(flash), "-r", 1, "-o", "json"
        return float(json.loads(self._run("llama-bench", *words))[0]["avg_ts"])

    def streams(self, count: int, prompt: int, generated: int, flash: bool) -> float:
        """Generated tokens a second, over all streams."""
        words = "-npl", count, "-npp", prompt, "-ntg", generated, "-c", count * 256
        more = "-fa", "on" if flash else "off", "--output-format", "jsonl"
        lines = self._run("llama-batched-bench", *words, *more).splitlines()
        return float(json.loads(next(line for line in lines if "speed_tg" in line))["speed_tg"])

    def logprobs(self, text: Path, length: int, pieces: int) -> tuple[Tensor, Tensor]:
        """The text's tokens, [pieces, length], and the logprobs that follow positions length / 2 to
        length - 2 of each piece, as llama-perplexity saves them."""
        saved = text.with_suffix(".logits")
        words = "-f", text, "-c", length, "--chunks", pieces, "--kl-divergence-base", saved
        self._run("llama-perplexity", *words)
        with saved.open("rb") as file:
            file.seek(len(b"_logits_"))
            length, vocabulary, pieces = np.fromfile(file, np.int32, 3).tolist()
            tokens = np.fromfile(file, np.int32, pieces * length).reshape(pieces, length)
            levels = ("levels", "u2", vocabulary + vocabulary % 2)
            rows = np.fromfile(
                file, np.dtype([("step", "f4", (1,)), ("floor", "f4", (1,)), levels])
            )
        values = rows["floor"] + rows["step"] * rows["levels"][:, :vocabulary]
        return torch.from_numpy(tokens).long(), torch.from_numpy(values).view(
            pieces, -1, vocabulary
        )


def _run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
