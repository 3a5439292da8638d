"""Runs the peers, llama.cpp and ik_llama.cpp, on the same weights as Baton."""

import argparse
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.shared.machine import usable_cores
from benchmarks import write_gguf

LLAMA, IK = "llama.cpp", "ik_llama.cpp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--ik-llama-cpp", type=Path, help="the same for ik_llama.cpp (default: leave it out)")
    add("--gguf-dir", type=Path, required=True, help="where their copies of the weights are kept")


def peers(arguments: argparse.Namespace, model: str, quantized: bool) -> list["Peer"]:
    """Returns the peers, with llama.cpp first. The first call converts the weights to GGUF."""
    arguments.gguf_dir.mkdir(parents=True, exist_ok=True)
    bf16, q8 = arguments.gguf_dir / "bf16.gguf", arguments.gguf_dir / "q8.gguf"
    if not bf16.exists():
        write_gguf.main(model, str(bf16))
    if quantized and not q8.exists():
        _run(arguments.llama_cpp / "llama-quantize", bf16, q8, "Q8_0")
    folders = {LLAMA: arguments.llama_cpp, IK: arguments.ik_llama_cpp}
    return [Peer(name, path, q8 if quantized else bf16) for name, path in folders.items() if path]


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    gguf: Path

    def command(self, program: str, *words: object) -> list[str]:
        common = "-m", self.gguf, "-t", usable_cores()
        return list(map(str, [self.programs / program, *common, *words]))

    def _run(self, program: str, *words: object) -> str:
        return _run(*self.command(program, *words))

    def rates(self, flags: str, streams: int, prompt: int, generated: int) -> tuple[float, float]:
        """Returns prompt tokens a second and generated tokens a second, over all streams."""
        context = streams * -(-(prompt + generated) // 256) * 256
        # With several streams, their prompts already warm the peer up before decode is timed.
        warm_up = "32," if streams == 1 else ""
        sizes = "-npl", streams, "-npp", f"{warm_up}{prompt}", "-ntg", generated, "-c", context
        table = self._run("llama-batched-bench", *sizes, *flags.split())
        cells = re.findall(r"^\|[\d.| ]+\|$", table, re.MULTILINE)[-1].split("|")
        return float(cells[6]), float(cells[8])

    def logprobs(self, text: Path, length: int, pieces: int) -> tuple[Tensor, Tensor]:
        """Returns the text's tokens, [pieces, length], and the logprobs that follow positions
        length / 2 to length - 2 of each piece, as llama-perplexity saves them."""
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
    return done.stdout + done.stderr
