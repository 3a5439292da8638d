import json
import shlex

import pytest

from baton.bench import sweep
from baton.cli.main import build_parser
from tests.released.surface import keys_of, recorded
from tests.support.servers import run_baton


def test_the_sweep_ends_with_a_command_that_parses(tiny, tmp_path):
    flags = "--input-len 200 --output-len 4 --num-prompts 3 --request-rates 20 40 --chunk-sizes 64"
    flags += (
        " --decode-shares 0.5 --goodput ttft:600000 --max-model-len 300 --result-filename a.json"
    )
    done = run_baton("bench", "split", tiny, *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    saved = json.loads((tmp_path / "a.json").read_text())
    assert [
        (each["setup"][:5], each["request_rate"], each["completed"]) for each in saved["trials"]
    ] == [(setup, rate, 3) for setup in ("coloc", "split") for rate in (20, 40)]
    assert set(keys_of(recorded("bench_split"))) - set(keys_of(saved)) == set()
    assert done.stdout.split("\n")[-2].strip() == saved["command"]
    advised = build_parser().parse_args(shlex.split(saved["command"])[1:])
    assert (advised.model_tag, advised.max_model_len) == (tiny, 300)
    assert (tmp_path / "bench-split.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("together", "apart", "opening", "command"),
    [
        (2, 1, "Colocated wins.", "serve"),
        (2, 2.05, "Colocated wins,", "serve"),
        (2, 3, "Splitting wins.", "up"),
        (0, 0, "No setup", None),
    ],
)
def test_the_verdict_compares_each_side_at_its_best(together, apart, opening, command):
    goodputs = {sweep.colocated(64): together, sweep.colocated(512): 0, sweep.split(0.5, 2): apart}
    trials = [
        sweep.Trial(setup, rate, {"request_goodput": goodput / rate})
        for setup, goodput in goodputs.items()
        for rate in (1, 2)
    ]
    text, best = sweep.verdict(trials)
    assert text.startswith(opening)
    assert (best and best.command) == command
    assert best != sweep.colocated(512)


def test_divisions_are_whole_cores():
    assert sweep.decode_shares(1) == []
    assert sweep.decode_shares(4) == [0.25, 0.5, 0.75]
    assert sweep.decode_shares(64) == [eighths / 8 for eighths in range(1, 8)]
