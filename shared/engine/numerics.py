"""Names the arithmetic that turns weights and tokens into logits and samples."""

import logging
import platform
from importlib import metadata

import torch
import xxhash

from baton.shared.models.loader import Model
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.probe.checks import short_form, wrong_bits
from baton.shared.ops.pytorch.backend import TorchBackend
from baton.shared.torch_threads import limited_torch_threads

log = logging.getLogger(__name__)

# Raise this with any change that moves a bit of a supported checkpoint's KV cache, logprobs or
# samples. Workers of different versions then have different fingerprints and share no KV cache.
# Then run scripts/record_digests.py.
VERSION = 5
_SAME_BITS = {"avx512vnni": "avx2", "avxvnni": "avx2", "i8mm": "dotprod"}
EVERY_PROCESSOR = "every processor"


def describe_kernels(model: Model) -> str:
    """Returns a name that is equal on all processors that compute this model's bits alike.

    docs/arithmetic.md defines every sum but those in bf16, which depend on the instruction set.
    Torch chooses its own kernels, by its version and by the device.
    """
    backend, in_integers = model.backend, model.precision.cache_dtype == torch.int8
    name = _SAME_BITS.get(backend.name, backend.name)
    if backend.name == "triton":  # Its compiler chooses the instructions for sums in bf16.
        where = _device_name(backend.device) if backend.device.type == "cuda" else "its interpreter"
        name = f"triton {metadata.version('triton')} on {where}"
    if name == "portable" and platform.machine() != "x86_64":  # There it fuses products in bf16.
        name += f" on {platform.machine()}"
    if backend.exact and in_integers and Floats(torch.bfloat16) not in model.encodings:
        name = _checked_name(model)
    if isinstance(backend, TorchBackend):
        name = f"torch {torch.__version__} on {_device_name(backend.device)}"
    return f"{name}, version {VERSION}"


def _checked_name(model: Model) -> str:
    """Only kernels that pass the probe's short form here may claim every processor's bits."""
    name = model.backend.name
    with limited_torch_threads(1):
        wrong = wrong_bits(model.backend, short_form(model.encodings))
    if not wrong:
        return EVERY_PROCESSOR
    log.warning(
        "THE %s KERNELS DO NOT GIVE THE EXPECTED BITS on this machine, in: %s. This worker's "
        "answers may differ from other workers', so it has a fingerprint of its own. "
        "`baton doctor` checks more.",
        *(name.upper(), "; ".join(wrong)),
    )
    return f"{name} with other bits ({xxhash.xxh3_64_hexdigest(repr(wrong).encode())})"


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.cpu.get_cpu_capability()
