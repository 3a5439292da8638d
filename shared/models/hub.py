"""Finds a model's folder from a hub id or a path, and downloads it if needed. Loads no torch."""

import json
import logging
from pathlib import Path
from typing import Any

from filelock import FileLock

from baton.shared.errors import SetupError

log = logging.getLogger(__name__)

_DESCRIPTION = ["*.json", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "quant_model_weight*.safetensors"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return value


def ascend_descriptions(folder: Path) -> list[Path]:
    """Returns the description files that mark an export from Ascend's msModelSlim. Such exports
    name their weight files differently."""
    return sorted(folder.glob("quant_model_description*.json"))


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that the checkpoint should have."""
    stem = "quant_model_weight*" if ascend_descriptions(folder) else "model"
    for index in sorted(folder.glob(f"{stem}.safetensors.index.json")):
        names = set(read_json(index).get("weight_map", {}).values())
        return [folder / name for name in sorted(names)]
    return sorted(folder.glob(f"{stem}.safetensors")) or [folder / "model.safetensors"]


def locate(model: str, weights: bool = True) -> Path:
    """Returns the model's folder, after downloading what is missing. With `weights` off, it needs
    only the configuration and the tokenizer."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser().resolve()
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"The model folder {model} does not exist.")
    return _downloaded(model, weights) or _download(model, weights)


def _downloaded(model: str, weights: bool) -> Path | None:
    """Returns the folder in the hub's cache if it is complete. That needs no network, so a second
    launch is quick and works offline."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
    needed += weight_files(folder) if weights else []
    return folder if all(path.exists() for path in needed) else None


def _download(model: str, weights: bool) -> Path:
    from huggingface_hub import constants, snapshot_download

    try:
        # Workers take turns, so that one shows the progress and the others find it done.
        with FileLock(Path(constants.HF_HUB_CACHE, ".locks", "baton.lock")):
            if folder := _downloaded(model, weights):
                return folder
            log.info("Downloading the %s of %s", "weights" if weights else "configuration", model)
            patterns = _DESCRIPTION + (_WEIGHTS if weights else [])
            return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"{model} is no folder, and it could not be downloaded: {reason} "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from None
