"""Names the arithmetic that turns weights and tokens into logits and samples."""

import torch

from baton.shared.models.loader import Model
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.pytorch.backend import TorchBackend

# Raise this with any change that moves a bit of a supported checkpoint's KV cache, logprobs or
# samples. Workers of different versions then have different fingerprints and share no KV cache.
VERSION = 3
_SAME_BITS = {"avx512vnni": "avx2"}
EVERY_PROCESSOR = "every processor"


def describe_kernels(model: Model) -> str:
    """Names the processors that compute the same bits as this one. docs/arithmetic.md defines them
    all but for sums in bf16. Torch chooses its own kernels, by its version and by the device."""
    backend, in_integers = model.backend, model.precision.cache_dtype == torch.int8
    name = _SAME_BITS.get(backend.name, backend.name)
    if backend.exact and in_integers and Floats(torch.bfloat16) not in model.encodings:
        name = EVERY_PROCESSOR
    if isinstance(backend, TorchBackend):
        name = f"torch {torch.__version__} on {_device_name(backend.device)}"
    return f"{name}, version {VERSION}"


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()
