"""The scripts in scripts/deployments, under a small load. They need their ports to be free."""

import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts" / "deployments"


@pytest.mark.layouts
@pytest.mark.parametrize(
    "command",
    [
        pytest.param("split_v32.sh", marks=pytest.mark.slow),
        pytest.param("r1_w8a8.sh 1", marks=pytest.mark.exhaustive),
        pytest.param("r1_w8a8.sh 16", marks=pytest.mark.exhaustive),
    ],
)
def test_a_deployment_serves_its_bench_and_ends_empty(command):
    script, *words = command.split()
    load = "--num-prompts", "8", "--random-output-len", "8"
    done = subprocess.run([SCRIPTS / script, *words, *load], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "vllm:kv_cache_usage_perc 0.0" in done.stdout
    assert "Traceback" not in done.stderr
