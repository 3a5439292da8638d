"""The way of reading for a lone row is measured once for each machine."""

import json
import time

import pytest

from baton.shared.ops.native.streams import STREAMS, best_streams


def favouring(fast):
    return lambda: {n: (lambda n=n: time.sleep(0 if n == fast else 0.02)) for n in STREAMS}


@pytest.mark.parametrize("fast", STREAMS)
def test_the_faster_way_is_chosen_and_remembered(tmp_path, fast):
    assert best_streams("avx2", tmp_path, favouring(fast)) == fast
    assert best_streams("avx2", tmp_path, pytest.fail) == fast
    other = sum(STREAMS) - fast
    assert best_streams("avx512", tmp_path, favouring(other)) == other


@pytest.mark.parametrize("text", ["", '{"version":1,"streams":9}', '{"version":2,"streams":1}'])
def test_an_unusable_record_is_measured_again(tmp_path, text):
    best_streams("avx2", tmp_path, favouring(1))
    (path,) = tmp_path.glob("*.json")
    path.write_text(text)
    assert best_streams("avx2", tmp_path, favouring(4)) == 4
    assert json.loads(path.read_text()) == {"version": 1, "streams": 4}


def test_a_folder_that_cannot_be_written_does_not_stop_a_start(tmp_path):
    (tmp_path / "file").touch()
    assert best_streams("avx2", tmp_path / "file", favouring(1)) == 1


def test_the_kernels_measure_themselves(native, tmp_path):
    native.tune(tmp_path)
    (path,) = tmp_path.glob("*.json")
    assert json.loads(path.read_text())["streams"] in STREAMS
