"""scripts/gpu_check.sh, as far as it runs on any machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.gpu_engines import Shape

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"


def gpu_check(*flags):
    env = os.environ | {"PYTHON": sys.executable}
    return subprocess.run([SCRIPT, *flags], capture_output=True, text=True, env=env)


def rows_of(report):
    return [line[2:-2].split(" | ") for line in report.splitlines() if line.startswith("|")][2:]


@pytest.mark.parametrize("flags", ["--quick", "--layers", "--tiny --layers 0"])
def test_a_wrong_flag_is_refused_before_any_work(flags):
    done = gpu_check(*flags.split())
    assert (done.returncode, done.stdout) == (2, "") and "Usage" in done.stderr


@pytest.mark.parametrize(
    ("size", "theirs", "verdict"),
    [
        (50, {"eager": 9, "compiled": 3}, "met"),
        (40, {"eager": 9, "compiled": 3}, "missed"),
        (50, {"eager": 9, "compiled": 2}, "missed"),
        (50, {"eager": 9}, "unknown, because transformers did not finish"),
    ],
)
def test_a_target_needs_both_the_ceiling_and_the_fastest_peer(capsys, size, theirs, verdict):
    load = "decode, 1 stream"
    results = {("transformers", mode): {load: {"seconds": each}} for mode, each in theirs.items()}
    results["triton", "bf16"] = {load: {"seconds": 1, "bytes": size}}
    gpu.report(results, Shape(), gpu.Ceilings(bytes=100, operations=1))
    assert rows_of(capsys.readouterr().out)[-1][-1] == verdict


@pytest.mark.exhaustive
def test_the_tiny_form_runs_every_engine():
    done = gpu_check("--tiny")
    assert done.returncode == 0 and "Correctness: passed." in done.stdout, done.stdout + done.stderr
    expected = {(load, " ".join(engine)) for load in gpu.TINY.loads for engine in gpu.ENGINES}
    expected.remove(("prefill of 24", "transformers compiled"))
    assert {tuple(row[:2]) for row in rows_of(done.stdout)} == expected, done.stderr
