import itertools
import json
import math
import random
import statistics

import pytest

from baton.bench.client import Timing
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load, Ramp
from baton.bench.report import summarize
from baton.shared.models.hub import locate
from baton.shared.text.tokenizer import Tokenizer
from tests.support.models import SMOL
from tests.support.servers import run_baton


@pytest.fixture(scope="module")
def fleet(module_servers, tiny):
    return module_servers.start("up", tiny, "--max-model-len", 2048)


def bench(fleet, tmp_path, flags):
    saved = tmp_path / "result.json"
    words = "--port", fleet.port, "--save-result", "--result-filename", saved
    return run_baton("bench", "serve", *words, *flags.split()), json.loads(saved.read_text())


async def test_200_requests_at_concurrency_64_leave_both_pools_empty(fleet, tmp_path):
    done, result = bench(
        fleet, tmp_path, "--num-prompts 200 --max-concurrency 64 --goodput e2el:600000"
    )
    assert done.returncode == 0, done.stderr
    assert (result["format_version"], result["completed"], result["failed"]) == (1, 200, 0)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (200 * 1024, 200 * 128)
    assert result["request_goodput"] == result["request_throughput"]
    assert "P99 ITL (ms):" in done.stdout
    assert "200/200" in done.stderr
    assert await fleet.metric("baton:kv_transfer_failures_total") == 0
    await fleet.until_empty()


def test_the_rate_spaces_chat_requests_out(fleet, tmp_path):
    flags = "--backend openai-chat --num-prompts 20 --random-input-len 8 --random-output-len 2"
    _, result = bench(fleet, tmp_path, f"{flags} --request-rate 10")
    assert (result["completed"], result["total_output_tokens"]) == (20, 40)
    assert result["duration"] > 1


def test_vllms_flags_reach_the_requests_and_the_result(fleet, tmp_path):
    flags = "--num-prompts 2 --input-len 8 --output-len 9 --save-detailed --metadata tp=1 "
    flags += '--extra-body {"max_tokens":3} --request-id-prefix mine- --custom-skip-chat-template'
    done, result = bench(fleet, tmp_path, flags)
    assert (result["input_lens"], result["output_lens"], result["tp"]) == ([8, 8], [3, 3], "1")
    assert "Without effect: --custom-skip-chat-template" in done.stderr
    assert "[mine-1] " in fleet.log
    words = "--port", fleet.port, "--num-prompts", 1, "--input-len", 8, "--output-len", 1
    saved = "--append-result", "--result-filename", tmp_path / "all.jsonl"
    for label in "ab":
        run_baton("bench", "serve", *words, *saved, "--label", label, "--header", "X-Request-Id=h")
    assert [json.loads(line)["label"] for line in saved[-1].read_text().splitlines()] == ["a", "b"]
    assert "[h] " in fleet.log


@pytest.mark.parametrize(("exponential", "middle"), [(False, 2.5), (True, 2)])
def test_a_ramp_raises_the_rate(exponential, middle):
    load = Load(burstiness=math.inf, ramp=Ramp(1, 4, exponential))
    assert load.arrivals(3, random.Random(0)) == pytest.approx([0, 1 / middle, 1 / middle + 1 / 4])


def test_failed_requests_are_counted_and_explained(fleet, tmp_path):
    done, result = bench(fleet, tmp_path, "--num-prompts 3 --random-input-len 4000")
    assert (done.returncode, result["completed"], result["failed"]) == (1, 0, 3)
    assert "maximum context length" in done.stderr


def test_the_figures_follow_their_definitions():
    timings = [Timing(10, 5, [0.1, 0.2, 0.5]), Timing(20, 1, [0.3]), Timing(99, error="refused")]
    result = summarize(timings, 2, {"ttft": 200, "tpot": 150}, [50])
    expected = {
        "failed": 1,
        "total_token_throughput": 18,
        "request_goodput": 0.5,
        "mean_ttft_ms": 200,
        "mean_tpot_ms": 100,
        "p50_itl_ms": 200,
        "p99_e2el_ms": 498,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_random_prompts_have_their_length_and_follow_the_seed():
    tokenizer = Tokenizer(locate(SMOL, weights=False))
    dataset = RandomDataset(100, 10, range_ratio=0.5, prefix_length=20)
    drawn = dataset.draw(tokenizer, 30, random.Random(1))
    assert drawn == dataset.draw(tokenizer, 30, random.Random(1))
    samples = [sample for (sample,) in drawn]
    lengths = {len(tokenizer.encode(sample.prompt)) for sample in samples}
    assert len(lengths) > 10
    assert 70 <= min(lengths) <= max(lengths) <= 170
    assert len({sample.prompt[:30] for sample in samples}) == 1


def test_later_turns_carry_the_conversation_and_warm_ups_do_not_count(fleet, tmp_path):
    flags = "--num-prompts 2 --num-turns 3 --random-input-len 100 --random-output-len 1"
    done, result = bench(fleet, tmp_path, f"{flags} --num-warmups 2 --plot {tmp_path}/a.png")
    assert (done.returncode, result["completed"], result["total_output_tokens"]) == (0, 6, 6)
    assert result["total_input_tokens"] == pytest.approx(2 * (100 + 200 + 300), rel=0.05)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


async def test_shared_prefixes_hit_the_cache(fleet, tmp_path):
    decode, hits = fleet.worker("decode"), "vllm:prefix_cache_hits_total"
    before = await decode.metric(hits)
    flags = "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 2 --num-prompts 6"
    bench(fleet, tmp_path, f"{flags} --prefix-repetition-output-len 1 --max-concurrency 1 --seed 3")
    assert await decode.metric(hits) - before == pytest.approx(4 * 256, rel=0.15)


def test_a_file_sets_the_lengths(fleet, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a b c", "output_tokens": 7}')
    _, result = bench(
        fleet, tmp_path, f"--dataset-name custom --dataset-path {path} --num-prompts 2"
    )
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (6, 14)


def test_a_flag_of_another_dataset_is_refused():
    done = run_baton("bench", "serve", "--sharegpt-output-len", 5)
    assert done.stderr == "baton: error: --sharegpt-output-len needs --dataset-name sharegpt.\n"


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_burstiness_changes_the_spread_of_gaps_and_not_their_mean(burstiness):
    arrivals = Load(10, burstiness=burstiness).arrivals(20_000, random.Random(0))
    gaps = [after - before for before, after in itertools.pairwise(arrivals)]
    assert statistics.mean(gaps) == pytest.approx(0.1, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.1 / burstiness**0.5, rel=0.05, abs=1e-6)
