"""Prints `baton doctor`'s report."""

import contextlib
import functools
import importlib.util
import platform
import time
from collections.abc import Callable, Iterator
from importlib import metadata

import torch
from torch import Tensor

from baton.shared.engine.numerics import VERSION
from baton.shared.machine import processor_name, total_memory, usable_cores
from baton.shared.ops.interface import Backend
from baton.shared.ops.native.library import unbuilt_instruction_sets, usable_instruction_sets
from baton.shared.ops.probe.checks import CASES, EXACT_CASES, are_close, digest, stored_digests
from baton.shared.ops.probe.trial import Case
from baton.shared.ops.selection import select_backend
from baton.shared.torch_threads import limited_torch_threads

_THREADS = 2  # enough to divide a kernel's work

Reference = Callable[[Case], list[Tensor]]


def examine(device: str | None, kernels: str | None) -> bool:
    """Checks every back end, or the chosen ones. Returns whether all is well."""
    backends = _backends(device, kernels)
    for label, text in _findings():
        print(f"{label:<10} {text}")
    print()
    if "portable" not in usable_instruction_sets():
        print("Nothing can be checked without the portable kernels.")
        return False
    portable = select_backend("cpu", "portable")
    reference = functools.cache(lambda case: case.results(portable))
    with limited_torch_threads(1):
        verdicts = [_check(backend, reference) for backend in backends]
    return all(verdicts)


def _findings() -> Iterator[tuple[str, str]]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    yield "Baton", f"{metadata.version('baton-serve')}, arithmetic version {VERSION}, {versions}"
    yield "Processor", f"{processor_name()}, {usable_cores()} usable cores"
    yield "Memory", f"{total_memory() / 1e9:.1f} GB"
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        yield "GPU", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.1f} GB"
    if not torch.cuda.device_count():
        yield "GPU", "none" if torch.version.cuda else "none, and this torch has no CUDA"
    yield "Kernels", ", ".join(usable_instruction_sets()) or "none"
    if unbuilt := unbuilt_instruction_sets():
        yield "Not built", f"{', '.join(unbuilt)}. Install a C++20 compiler, then Baton again."


def _backends(device: str | None, kernels: str | None) -> list[Backend]:
    if kernels:
        return [select_backend(device or "cpu", kernels)]
    choices = {"cpu": [*usable_instruction_sets(), "torch"], "cuda": ["torch"]}
    if importlib.util.find_spec("triton"):
        choices["cuda"].insert(0, "triton")
    devices = [device] if device else ["cpu", *["cuda"] * torch.cuda.is_available()]
    found = (select_backend(each, name) for each in devices for name in choices[each])
    return list({(backend.name, backend.device): backend for backend in found}.values())


def _check(backend: Backend, reference: Reference) -> bool:
    print(f"{backend.name} on {backend.device}: ", end="", flush=True)
    start, expected = time.perf_counter(), stored_digests().cases
    backend.set_threads(_THREADS)
    with contextlib.closing(backend):
        faults = [
            f"{case.name} {fault}"
            for case in CASES
            if (fault := _fault(backend, case, expected, reference))
        ]
    if faults:
        print(f"FAILED {len(faults)} of {len(CASES)} cases", *faults, sep="\n  ")
        return False
    exact = len(EXACT_CASES) * backend.exact
    counts = f"{exact} cases have the expected bits, and " * backend.exact
    counts += f"{len(CASES) - exact} cases are close to the portable kernels"
    print(f"ok. {counts} ({time.perf_counter() - start:.1f} s)")
    return True


def _fault(
    backend: Backend, case: Case, expected: dict[str, str], reference: Reference
) -> str | None:
    try:
        results = case.results(backend)
    except Exception as error:  # The other cases may show where the trouble lies.
        return f"raised {error!r}"
    is_exact = backend.exact and case.exact
    if is_exact and digest(results) == expected[case.name]:
        return None
    if not are_close(results, reference(case)):
        return "is far from the portable kernels"
    return "has other bits than expected" if is_exact else None
