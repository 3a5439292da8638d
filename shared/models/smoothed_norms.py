"""Chooses between the two copies of a norm in an export from msModelSlim.

Smoothing moves a factor from a linear layer into the norm before it. The exporter stores the
smoothed norm as `.module.weight` and `.module.bias`. Older versions leave the original in
`.weight`, for the linear layers that stay in floating point.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.stored_tensor import StoredTensor

# For each norm that msModelSlim may smooth, the linear layers that can read its output.
_READERS = {
    "norm": ["lm_head"],
    "input_layernorm": [
        f"self_attn.{name}"
        for name in ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
    ],
    "post_attention_layernorm": [
        f"mlp.{block}{name}_proj"
        for block in ("", "experts.0.", "shared_experts.")
        for name in ("gate", "up")
    ],
    "q_a_layernorm": ["q_b_proj"],
    "kv_a_layernorm": ["kv_b_proj"],
}


def with_smoothed_norms(
    tensors: Mapping[str, StoredTensor], view: Callable[[StoredTensor], Tensor]
) -> dict[str, StoredTensor]:
    """Returns the tensors with the right copy of each norm as its `.weight` and `.bias`."""
    chosen = dict(tensors)
    norms = {name.rpartition(".module.")[0] for name in tensors if ".module." in name}
    for norm in sorted(norms):
        if _is_smoothed(norm, tensors, view):
            for part in ("weight", "bias"):
                if smoothed := tensors.get(f"{norm}.module.{part}"):
                    chosen[f"{norm}.{part}"] = smoothed
    return chosen


def _is_smoothed(
    norm: str, tensors: Mapping[str, StoredTensor], view: Callable[[StoredTensor], Tensor]
) -> bool:
    """Tells whether the layers that read a norm expect its smoothed copy."""
    plain, smoothed = tensors.get(f"{norm}.weight"), tensors.get(f"{norm}.module.weight")
    if not plain or not smoothed or torch.equal(view(plain).float(), view(smoothed).float()):
        return True
    parent, _, kind = norm.rpartition(".")
    prefix = "" if parent == "model" else f"{parent}."
    readers = (f"{prefix}{reader}.weight" for reader in _READERS.get(kind, []))
    quantized = {tensors[name].dtype == "I8" for name in readers if name in tensors}
    if len(quantized) > 1:
        raise SetupError(
            f"{norm} has an original and a smoothed weight, and only some of the layers after it "
            "are quantised, so it would need both. Export it with a current msModelSlim."
        )
    return all(quantized)
