"""--hf-overrides: changes to a checkpoint's config.json, with the meaning that vLLM gives them."""

from collections.abc import Mapping
from typing import Any

_ROPE = "rope_parameters", "rope_scaling"
# transformers reads either name of a pair, so the file's must not outlive the override's.
_OTHER_NAME = {a: b for pair in (_ROPE, ("dtype", "torch_dtype")) for a, b in (pair, pair[::-1])}


def overridden(
    config: Mapping[str, Any], overrides: Mapping[str, Any], merging: bool = False
) -> dict[str, Any]:
    """An override replaces its setting whole, except within `text_config`, where objects are
    merged. New rope settings keep the old `rope_theta` unless they have their own."""
    result = dict(config)
    for key, value in overrides.items():
        old = result.pop(_OTHER_NAME.get(key, key), None) or result.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            if merging or key == "text_config":
                value = overridden(old, value, merging=True)
            elif key in _ROPE and "rope_theta" in old and "rope_theta" not in overrides:
                value = {"rope_theta": old["rope_theta"]} | value
        result[key] = value
    # A rope_theta among the rope settings would beat the one that was asked for.
    for key in _ROPE if "rope_theta" in overrides else ():
        if key not in overrides and "rope_theta" in (result.get(key) or {}):
            result[key] = result[key] | {"rope_theta": overrides["rope_theta"]}
    return result
