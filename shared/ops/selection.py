"""Chooses a back end from --device and --kernels."""

import functools
import importlib.util
import logging

import torch

from baton.shared.errors import SetupError
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.interface import Backend
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import unbuilt_instruction_sets, usable_instruction_sets
from baton.shared.ops.probe.checks import CASES, are_close, short_form, wrong_bits
from baton.shared.ops.pytorch.backend import TorchBackend
from baton.shared.torch_threads import limited_torch_threads

log = logging.getLogger(__name__)

_IN_BF16 = "bf16: many rows", "bf16: experts", "bf16 cache: grouped heads", "bf16 cache: latents"


def select_backend(device: str, kernels: str) -> Backend:
    """Returns a new back end. On the CPU, `auto` takes the best instruction set that was built."""
    if device == "cuda":
        if kernels not in ("auto", "triton", "torch"):
            raise SetupError(f"--kernels {kernels} runs on the CPU only. Drop it or --device cuda.")
        if not torch.cuda.is_available():
            raise SetupError("--device cuda needs a GPU and a CUDA build of torch; one is missing.")
        gpu = torch.device("cuda", torch.cuda.current_device())
        if kernels == "auto":
            return checked_triton_or_torch(gpu)
        return _triton(gpu) if kernels == "triton" else TorchBackend(gpu)
    if kernels == "triton":
        return _triton(torch.device(device))
    if kernels == "torch":
        return TorchBackend(torch.device(device))
    usable, unbuilt = usable_instruction_sets(), unbuilt_instruction_sets()
    if kernels == "auto" and not usable:
        log.warning(
            "THE NATIVE KERNELS ARE NOT BUILT. Falling back to the torch back end, which is much "
            "slower and not bit-exact. Install a C++20 compiler, then install Baton again."
        )
        return TorchBackend(torch.device(device))
    advice = "Install a newer C++20 compiler, then install Baton again."
    if kernels in unbuilt:
        raise SetupError(
            f"--kernels {kernels} was not built, though this processor runs it. {advice}"
        )
    if kernels == "auto" and unbuilt:
        log.warning(
            "THE %s KERNELS ARE NOT BUILT, though this processor runs them. Using %s. %s",
            *(" AND ".join(unbuilt).upper(), usable[0], advice),
        )
    if kernels != "auto" and kernels not in usable:
        choices = ", ".join([*usable, "torch"])
        raise SetupError(f"--kernels {kernels} is not available on this machine. It has {choices}.")
    return NativeBackend(usable[0] if kernels == "auto" else kernels)


def checked_triton_or_torch(device: torch.device) -> Backend:
    """The Triton kernels are chosen only on a machine where they have just been seen to work."""
    if fault := _triton_fault(device):
        log.warning(
            "THE TRITON KERNELS ARE NOT USED. Falling back to the torch back end, which is not "
            "tuned and not bit-exact. The reason: %s",
            fault,
        )
        return TorchBackend(device)
    return _triton(device)


def _triton(device: torch.device) -> Backend:
    if not importlib.util.find_spec("triton"):
        raise SetupError("Triton is not installed. Install Baton with its extra named triton.")
    from baton.shared.ops.triton.backend import TritonBackend

    return TritonBackend(device)


@functools.cache
def _triton_fault(device: torch.device) -> str | None:
    """Runs the probe's short form, its main cases in bf16, and the back end's own checks."""
    try:
        backend, reference = _triton(device), NativeBackend("portable")
        from baton.shared.ops.triton import self_check

        with limited_torch_threads(1):
            wrong = [*wrong_bits(backend, short_form([Int8.rotating(256)]))]
            for case in (case for case in CASES if case.name in _IN_BF16):
                if not are_close(case.results(backend), case.results(reference)):
                    wrong.append(case.name)
            if not self_check.replays_rightly(backend):
                wrong.append("a replayed step")
            if not self_check.replays_prompts_rightly(backend):
                wrong.append("a replayed step with prompts")
            if not self_check.is_batch_invariant(backend):
                wrong.append("one row in batches of several sizes")
    except Exception as error:  # A compiler or a driver may raise anything.
        return str(error) if isinstance(error, SetupError) else repr(error)
    return f"they are wrong in: {'; '.join(wrong)}. `baton doctor` checks more." if wrong else None
