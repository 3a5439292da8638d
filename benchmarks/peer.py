"""Runs the peers, llama.cpp and ik_llama.cpp, on the same weights as Baton."""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.shared.machine import usable_cores
from baton.shared.models.hub import locate

LLAMA, IK = "llama.cpp", "ik_llama.cpp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--ik-llama-cpp", type=Path, help="the same for ik_llama.cpp (default: leave it out)")
    add("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py, for a new --gguf-dir")
    add("--gguf-dir", type=Path, required=True, help="where their copies of the weights are kept")


def gguf_file(arguments: argparse.Namespace, model: str, kind: str) -> Path:
    """Returns a model as BF16 or as one of llama-quantize's types, and makes the file if needed."""
    path: Path = arguments.gguf_dir / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind != "BF16":
        source = gguf_file(arguments, model, "BF16")
        _run(_command(arguments.llama_cpp / "llama-quantize", source, partial, kind))
    elif arguments.converter:
        output = "--outtype", "bf16", "--outfile", partial
        _run(_command(sys.executable, arguments.converter, locate(model), *output))
    else:
        raise SystemExit(f"{path} is missing. Name llama.cpp's converter with --converter.")
    return partial.rename(path)


def peers(arguments: argparse.Namespace, gguf: Path) -> list["Peer"]:
    """Returns the peers for one file, with llama.cpp first."""
    folders = {LLAMA: arguments.llama_cpp, IK: arguments.ik_llama_cpp}
    return [Peer(name, path, gguf) for name, path in folders.items() if path]


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    gguf: Path

    @property
    def kind(self) -> str:
        return self.gguf.stem.rpartition("-")[2]

    def command(self, program: str, *words: object) -> list[str]:
        common = "-m", self.gguf, "-t", usable_cores()
        return _command(self.programs / program, *common, *words)

    def _run(self, program: str, *words: object) -> str:
        return _run(self.command(program, *words))

    def rates(self, flags: str, streams: int, prompt: int, generated: int) -> tuple[float, float]:
        """Returns prompt tokens a second and generated tokens a second, over all streams."""
        context = streams * -(-(prompt + generated) // 256) * 256
        # With several streams, their prompts already warm the peer up before decode is timed.
        warm_up = "32," if streams == 1 else ""
        sizes = "-npl", streams, "-npp", f"{warm_up}{prompt}", "-ntg", generated, "-c", context
        table = self._run("llama-batched-bench", *sizes, *flags.split())
        cells = re.findall(r"^\|[\d.| ]+\|$", table, re.MULTILINE)[-1].split("|")
        return float(cells[6]), float(cells[8])

    def rates_or_zeros(
        self, flags: str, streams: int, prompt: int, generated: int
    ) -> tuple[float, float]:
        """For a run that a benchmark can do without. Each peer aborts with some settings."""
        try:
            return self.rates(flags, streams, prompt, generated)
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            return 0, 0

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


def _command(*words: object) -> list[str]:
    """Makes paths absolute, because the command runs in another folder."""
    return [str(each.absolute() if isinstance(each, Path) else each) for each in words]


def _run(command: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs.
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr
