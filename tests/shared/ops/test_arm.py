"""The Arm kernels, cross-compiled and run under qemu."""

import re
import shutil

import pytest

from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import INSTRUCTION_SETS
from baton.shared.ops.probe.checks import CASES, digest, wrong_bits
from tests.support.arm import (
    COMPILER,
    OBJDUMP,
    QEMU,
    EmulatedBackend,
    arm_extensions,
    build_drivers,
    output_of,
)
from tests.support.kernels import SHORT_TURNS

# The least of qemu's processors that runs each library.
CPUS = {"portable": "cortex-a72", "dotprod": "neoverse-n1", "i8mm": "max"}
INSTRUCTIONS = {"portable": set(), "dotprod": {"sdot"}, "i8mm": {"sdot", "smmla"}}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((["dotprod", "i8mm"], ["-O1"]), id="quick", marks=pytest.mark.slow),
        pytest.param((list(CPUS), []), id="as installed", marks=pytest.mark.exhaustive),
    ],
)
def drivers(request, tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    return build_drivers(tmp_path_factory.mktemp("arm"), *request.param)


def test_every_library_that_is_built_on_arm_can_be_chosen():
    assert [name for name in INSTRUCTION_SETS if name in arm_extensions()] == list(CPUS)[::-1]


def test_each_library_has_its_instructions(drivers):
    for name, driver in drivers.items():
        found = re.findall(r"\t(sdot|smmla)\t", output_of(OBJDUMP, "-d", driver))
        assert set(found) == INSTRUCTIONS[name]


def test_a_processor_says_which_libraries_it_runs(drivers):
    runs = {
        cpu: output_of(QEMU, "-cpu", cpu, drivers["dotprod"], *INSTRUCTION_SETS).split()
        for cpu in CPUS.values()
    }
    assert runs == {"cortex-a72": [], "neoverse-n1": ["dotprod"], "max": ["i8mm", "dotprod"]}


def test_each_library_gives_the_stored_digests(drivers):
    for name, driver in drivers.items():
        with EmulatedBackend(driver, CPUS[name]) as backend:
            backend.set_threads(3)
            assert wrong_bits(backend) == {}, name


def test_floats_have_the_bits_of_the_portable_kernels_here(drivers):
    """That is more than is promised, but their vectors have the same width."""
    cases, here = [case for case in CASES if not case.exact], NativeBackend("portable")
    expected = {case.name: digest(case.results(here)) for case in cases}
    for name, driver in drivers.items():
        with EmulatedBackend(driver, CPUS[name]) as backend:
            backend.set_tuning(SHORT_TURNS)
            assert {case.name: digest(case.results(backend)) for case in cases} == expected, name
