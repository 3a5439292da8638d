"""Chooses a back end from --device and --kernels."""

import logging

import torch

from baton.shared.errors import SetupError
from baton.shared.ops.interface import Backend
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import unbuilt_instruction_sets, usable_instruction_sets
from baton.shared.ops.pytorch.backend import TorchBackend

log = logging.getLogger(__name__)


def select_backend(device: str, kernels: str) -> Backend:
    """Returns a new back end. On the CPU, `auto` takes the best instruction set that was built."""
    if device == "cuda":
        if kernels not in ("auto", "torch"):
            raise SetupError(f"--kernels {kernels} runs on the CPU only. Drop it or --device cuda.")
        if not torch.cuda.is_available():
            raise SetupError("--device cuda needs a GPU and a CUDA build of torch; one is missing.")
        return TorchBackend(torch.device("cuda", torch.cuda.current_device()))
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
