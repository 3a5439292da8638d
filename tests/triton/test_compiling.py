"""Every Triton kernel compiles for real GPUs at real shapes. No GPU is needed for that."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton.shared.ops.triton import kernels

# For each compute capability, its instruction for large products and a block's shared memory.
GPUS = {90: ("wgmma", 227 * 1024), 80: ("mma", 163 * 1024)}
KERNELS = {
    name
    for file in Path(kernels.__file__).parent.glob("*.py")
    for name in re.findall(r"^@kernel\ndef (\w+)", file.read_text(), re.MULTILINE)
}


def compiled_for_each_gpu(folder, *words):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", "tests.support.triton_compiler", *words]
    children = {}
    for gpu in GPUS:
        with (folder / f"{gpu}.jsonl").open("w") as file:
            children[gpu] = subprocess.Popen([*command, str(gpu)], stdout=file, env=env)
    assert [child.wait() for child in children.values()] == [0] * len(GPUS)
    return {gpu: (folder / f"{gpu}.jsonl").read_text().splitlines() for gpu in GPUS}


@pytest.mark.parametrize(
    "words",
    [
        pytest.param([], id="main", marks=pytest.mark.slow),
        pytest.param(
            ["--all"], id="all", marks=[pytest.mark.exhaustive, pytest.mark.timeout(3600)]
        ),
    ],
)
def test_kernels_use_tensor_cores_and_ieee_floats_and_spill_nothing(tmp_path, words):
    for gpu, lines in compiled_for_each_gpu(tmp_path, *words).items():
        reports, (widest, shared) = list(map(json.loads, lines)), GPUS[gpu]
        assert {each["kernel"] for each in reports} == KERNELS
        for each in reports:
            name, case = each["kernel"], each["pass"]
            assert each["spilled"] == 0 and each["shared"] <= shared, (gpu, each)
            in_floats = re.search("in fp|light kernels", case)
            if name == "matmul":  # Few products with int8 weights take the narrow instruction.
                is_narrow = re.search("(w8a8|int8).*one stream|experts.*(w8a8|int8).*streams", case)
                expected = [] if in_floats else ["mma" if is_narrow else widest]
                assert each["products"] == expected, (gpu, each)
            assert each["awaits"] == (gpu >= 90), (gpu, each)
            assert each["products"] or name not in ("attend", "index_scores"), (gpu, each)
            allowed = ["ex2.approx.ftz.f32"] if name == "attend" and "in bf16" in case else []
            assert each["inexact"] == allowed, (gpu, each)
