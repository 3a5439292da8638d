"""Finds a model's files, and downloads them if needed. Loads neither torch nor transformers."""

import contextlib
import fnmatch
import glob
import logging
import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from filelock import FileLock

from baton.shared.errors import SetupError
from baton.shared.models.gguf import download as gguf_download
from baton.shared.models.gguf import files as gguf_files
from baton.shared.models.hub_view import LATEST, HubView
from baton.shared.models.model_folder import SETTINGS, VOCABULARIES, weight_files, weight_names
from baton.shared.options import ModelOptions

log = logging.getLogger(__name__)


def locate(model: str, weights: bool = True, hub: HubView = LATEST) -> Path:
    """Returns the model's folder, or a GGUF model's first file, after downloading what is missing.
    With `weights` off, it needs only the configuration and the tokenizer, so a GGUF file from the
    hub may end after its header."""
    path = Path(os.path.expanduser(model))
    try:
        if path.is_dir():
            return _model_in(path.resolve())
        if path.is_file():
            return gguf_files.first_shard(path)
    except OSError as error:
        raise SetupError(f"Cannot read {model}: {error.strerror}.") from None
    if "://" in model or model.startswith(("hf.co/", "huggingface.co/")):
        raise SetupError(
            f"{model} is an address. Name a model on the hub as OWNER/NAME, and one of its GGUF "
            "files as OWNER/NAME:VARIANT, such as :Q4_K_M."
        )
    repository, colon, variant = model.partition(":")
    # A repository's own name may end in -GGUF or .gguf, but it has exactly one slash.
    is_file = gguf_files.is_gguf(repository) and (model.count("/") != 1 or path.parent.is_dir())
    if is_file or model.startswith(("/", ".", "~")):
        kind = "file" if gguf_files.is_gguf(model) else "folder"
        raise SetupError(f"The model {kind} {model} does not exist.")
    if colon:
        return _variant(repository, variant, weights, hub)
    return _downloaded(model, weights, hub) or _download(model, weights, hub)


def locate_model(options: ModelOptions, weights: bool = True) -> Path:
    hub = HubView(options.revision, options.download_dir, options.hub_token)
    return locate(options.model, weights, hub)


def locate_tokenizer(options: ModelOptions) -> Path:
    """Returns the folder or the GGUF file that has the tokenizer, which may be the model's."""
    name = options.tokenizer or options.model
    revision = options.tokenizer_revision or (options.revision if name == options.model else None)
    return locate(name, False, HubView(revision, options.download_dir, options.hub_token))


def _model_in(folder: Path) -> Path:
    """Returns the folder, or its GGUF model if it has no weights in transformers' layout."""
    if _has_weights(folder) or _is_checkpoint(os.listdir(folder)):
        return folder
    return gguf_files.model_in(folder) or folder


def _is_checkpoint(names: Collection[str]) -> bool:
    """Whether the files are meant as a checkpoint in transformers' layout, even a damaged one."""
    patterns = "*.safetensors", "pytorch_model*.bin"
    return "config.json" in names and any(fnmatch.filter(names, each) for each in patterns)


def _variant(repository: str, variant: str, weights: bool, hub: HubView) -> Path:
    """Returns the first file of a GGUF model on the hub."""
    if file := gguf_download.downloaded(repository, variant, weights, hub):
        return file
    with _downloading(repository, hub):
        file = gguf_download.downloaded(repository, variant, weights, hub)
        return file or gguf_download.download(repository, variant, weights, hub)


def _downloaded(model: str, weights: bool, hub: HubView) -> Path | None:
    """Returns the model in the hub's cache if it is complete. That needs no network, so a second
    launch is quick and works offline."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if file := gguf_download.downloaded(model, None, weights, hub):
            return file
        config = try_to_load_from_cache(model, "config.json", hub.cache, hub.revision)
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    complete = (folder / "tokenizer_config.json").exists() and _has_vocabulary(folder)
    return folder if complete and (not weights or _has_weights(folder)) else None


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ["tokenizer.json", *VOCABULARIES])


def _has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in weight_files(folder))
    except (SetupError, OSError):
        return False


def _download(model: str, weights: bool, hub: HubView) -> Path:
    from huggingface_hub import list_repo_files

    with _downloading(model, hub):
        if found := _downloaded(model, weights, hub):
            return found
        folder = _download_description(model, hub)
        is_described = (folder / "config.json").exists() and _has_vocabulary(folder)
        if _has_weights(folder) or (is_described and not weights):
            return folder
        present = list_repo_files(model, revision=folder.name, token=hub.token)
        if gguf_files.models_among(present) and not _is_checkpoint(present):
            return gguf_download.download(model, None, weights, hub)
        if weights:
            _download_weights(model, folder, present, hub)
        return folder


@contextlib.contextmanager
def _downloading(model: str, hub: HubView) -> Iterator[None]:
    """Wraps a download, and explains its errors. Workers take turns, so that one shows the progress
    and the others find it done."""
    try:
        with FileLock(hub.cache / ".locks" / "baton.lock"):
            yield
    except SetupError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"{model} is no folder, and it could not be downloaded: {reason} "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from None


def _download_description(model: str, hub: HubView) -> Path:
    """Downloads the small files. config.json comes last, so that a download that was cut short does
    not look complete."""
    from huggingface_hub import snapshot_download

    log.info("Downloading the configuration of %s", model)
    fetch = partial(snapshot_download, model, cache_dir=hub.cache, token=hub.token)
    left_out = ["config.json", "*/*.json"]
    folder = Path(fetch(revision=hub.revision, allow_patterns=SETTINGS, ignore_patterns=left_out))
    commit = folder.name
    if not _has_vocabulary(folder):
        fetch(revision=commit, allow_patterns=VOCABULARIES, ignore_patterns="*/*")
    fetch(revision=commit, allow_patterns="config.json")
    return folder


def _download_weights(model: str, folder: Path, present: Collection[str], hub: HubView) -> None:
    """Downloads the weights of the same commit as the configuration in `folder`."""
    from huggingface_hub import snapshot_download

    log.info("Downloading the weights of %s", model)
    commit = folder.name
    names = weight_names(folder, present)
    patterns = list(map(glob.escape, names))
    snapshot_download(
        model, revision=commit, cache_dir=hub.cache, allow_patterns=patterns, token=hub.token
    )
