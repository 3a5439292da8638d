"""`baton bench throughput`."""

import json

import pytest

from tests.support.servers import run_baton


def test_it_counts_the_tokens_that_it_times(tiny, tmp_path):
    sizes = "--input-len", 32, "--output-len", 6, "--num-prompts", 5, "--n", 2, "--num-warmups", 1
    files = "--model", tiny, "--output-json", tmp_path / "result.json"
    done = run_baton(
        "bench", "throughput", *sizes, *files, "--prefix-len", 8, "--disable-detokenize"
    )
    assert done.returncode == 0, done.stderr
    assert "Total num prompt tokens:  200\nTotal num output tokens:  60" in done.stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["format_version"], result["num_requests"]) == (1, 5)
    assert result["total_num_tokens"] == 260
    assert result["tokens_per_second"] == pytest.approx(260 / result["elapsed_time"])


def test_prompts_that_do_not_fit_are_one_clear_line(tiny):
    sizes = "--input-len", 100, "--output-len", 6, "--num-prompts", 1, "--max-model-len", 64
    done = run_baton("bench", "throughput", "--model", tiny, *sizes)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "maximum context length is 64" in done.stderr.splitlines()[-1]
