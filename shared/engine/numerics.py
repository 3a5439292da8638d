"""Names the arithmetic that turns weights and tokens into logits and samples."""

import torch

from baton.shared.ops.interface import Backend
from baton.shared.ops.pytorch.backend import TorchBackend

# Raise this with any change that moves a bit of a supported checkpoint's KV cache, logprobs or
# samples. Workers of different versions then have different fingerprints and share no KV cache.
VERSION = 2
_SAME_BITS = {"avx512vnni": "avx2"}  # setup.py says why


def describe_kernels(backend: Backend) -> str:
    """Returns the instruction set of the native kernels. Torch chooses its own kernels, by its
    version and by the device."""
    name = _SAME_BITS.get(backend.name, backend.name)
    if isinstance(backend, TorchBackend):
        name = f"torch {torch.__version__} on {_device_name(backend.device)}"
    return f"{name}, version {VERSION}"


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()
