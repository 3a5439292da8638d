"""The kernels' ways of working are measured once for each machine."""

import json
import time
from functools import partial

import pytest

from baton.shared.ops.native.tuning import OPPOSITE, UNMEASURED, Tuning, best_tuning

INCOMPLETE = {"short_turns": True, "streams": 4, "code_streams": 4, "shifted_sums": False}
STORED = INCOMPLETE | {"non_temporal": True, "shared_stretches": False}
MIXED = Tuning(**STORED)


def favouring(fast):
    def trial(choice, tuning):
        if getattr(tuning, choice) != getattr(fast, choice):
            time.sleep(0.002)

    return lambda choice: lambda tuning: lambda: trial(choice, tuning)


@pytest.mark.parametrize("fast", [UNMEASURED, OPPOSITE])
def test_the_faster_ways_are_chosen_and_remembered(tmp_path, fast):
    assert best_tuning("avx2", tmp_path, favouring(fast)) == fast
    assert best_tuning("avx2", tmp_path, pytest.fail) == fast
    assert best_tuning("avx512", tmp_path, favouring(MIXED)) == MIXED


def test_one_lucky_run_of_the_slower_way_does_not_decide(tmp_path):
    def prepare(choice, tuning):
        is_fast = getattr(tuning, choice) == getattr(MIXED, choice)
        lucky = iter([] if is_fast else [0])
        return lambda: time.sleep(next(lucky, 0.001 if is_fast else 0.01))

    assert best_tuning("avx2", tmp_path, lambda choice: partial(prepare, choice)) == MIXED


@pytest.mark.parametrize(
    "text",
    [
        "",
        json.dumps({"version": 1, "tuning": INCOMPLETE}),
        json.dumps({"version": 1, "tuning": STORED | {"streams": 9}}),
        json.dumps({"version": 2, "tuning": STORED | {"streams": 1}}),
    ],
)
def test_an_unusable_record_is_measured_again(tmp_path, text):
    best_tuning("avx2", tmp_path, favouring(OPPOSITE))
    (path,) = tmp_path.glob("*.json")
    path.write_text(text)
    assert best_tuning("avx2", tmp_path, favouring(MIXED)) == MIXED
    assert json.loads(path.read_text()) == {"version": 1, "tuning": STORED}


def test_a_folder_that_cannot_be_written_does_not_stop_a_start(tmp_path):
    (tmp_path / "file").touch()
    assert best_tuning("avx2", tmp_path / "file", favouring(OPPOSITE)) == OPPOSITE


def test_the_kernels_measure_themselves(native, tmp_path):
    native.tune(tmp_path)
    (path,) = tmp_path.glob("*.json")
    assert json.loads(path.read_text())["tuning"].keys() == STORED.keys()
