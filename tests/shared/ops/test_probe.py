"""The probe, and `baton doctor` and the check at start-up, which run it."""

import contextlib
import subprocess
import sys

import pytest
import torch

from baton.cli.main import build_parser
from baton.shared.engine import numerics
from baton.shared.ops.interface import Ops
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import usable_instruction_sets
from baton.shared.ops.native.recorder import Recorder
from baton.shared.ops.native.tuning import OPPOSITE, UNMEASURED
from baton.shared.ops.probe.checks import CASES, EXACT_CASES, stored_digests, wrong_bits
from tests.support.engines import LocalLLM
from tests.support.kernels import SHORT_TURNS
from tests.support.models import PRECISIONS


@contextlib.contextmanager
def flushing_denormals():
    """Puts this thread in the mode that loading a library built with -ffast-math would."""
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def doctor(*words):
    given = build_parser().parse_args(["doctor", *words])
    given.run(given)


def test_the_stored_digests_are_those_of_this_version():
    stored = stored_digests()
    assert stored.version == numerics.VERSION, "run scripts/record_digests.py"
    assert list(stored.cases) == [case.name for case in EXACT_CASES]
    assert len(set(stored.cases.values())) == len(EXACT_CASES)


@pytest.mark.parametrize(("threads", "tuning"), [(1, UNMEASURED), (3, OPPOSITE), (2, SHORT_TURNS)])
def test_every_library_gives_the_stored_digests(native, threads, tuning):
    native.set_threads(threads)
    native.set_tuning(tuning)
    assert wrong_bits(native) == {}


def test_the_probe_applies_every_operation_and_gets_numbers(monkeypatch):
    unused = set(Ops.__abstractmethods__)
    for name in Ops.__abstractmethods__:

        def noting(*arguments, name=name, operation=getattr(Recorder, name)):  # noqa: B008
            unused.discard(name)
            return operation(*arguments)

        monkeypatch.setattr(Recorder, name, noting)
    backend = NativeBackend("portable")
    for case in EXACT_CASES:
        assert all(each.isfinite().all() and each.any() for each in case.results(backend)), case
    assert not unused


def test_the_doctor_checks_every_back_end():
    command = [sys.executable, "-m", "baton", "doctor", "--device=cpu"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"Kernels    {', '.join(usable_instruction_sets())}\n" in report
    for name in usable_instruction_sets():
        assert f"{name} on cpu: ok. {len(EXACT_CASES)} cases have the expected bits" in report
    assert f"torch on cpu: ok. {len(CASES)} cases are close" in report


def test_the_doctor_names_the_cases_that_have_other_bits(capsys):
    with flushing_denormals(), pytest.raises(SystemExit) as stopped:
        doctor("--kernels", "auto")
    assert stopped.value.code == 1
    assert "\n  denormals has other bits than expected" in capsys.readouterr().out


def test_the_doctor_finds_a_wrong_or_broken_operation_in_torch(capsys, monkeypatch):
    monkeypatch.setattr(torch, "cos", torch.sin)
    monkeypatch.setattr(torch.Tensor, "cos", torch.Tensor.sin)
    monkeypatch.setattr(torch, "searchsorted", None)
    with pytest.raises(SystemExit):
        doctor("--kernels", "torch")
    report = capsys.readouterr().out
    assert "FAILED 3 of" in report and "\n  RoPE is far from the portable kernels" in report
    assert "\n  sampling raised TypeError" in report


def test_a_worker_with_other_bits_warns_and_does_not_claim_every_processor(tiny, caplog):
    settings = PRECISIONS["w8a8"] | {"kv_cache_dtype": "int8"}
    engine = LocalLLM(tiny, **settings).engine
    assert numerics.EVERY_PROCESSOR in engine.kernels and "EXPECTED BITS" not in caplog.text
    with flushing_denormals():
        kernels = LocalLLM(tiny, **settings).engine.kernels
    assert kernels.startswith(f"{engine.model.backend.name} with other bits")
    assert "DO NOT GIVE THE EXPECTED BITS" in caplog.text and "denormals" in caplog.text
