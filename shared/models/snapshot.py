"""A model as it was when its launch started, whatever has happened to its folder since."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from filelock import FileLock

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint, CheckpointIndex
from baton.shared.models.digests import Stamp, checkpoint_digest, stamp
from baton.shared.models.gguf.container import Container
from baton.shared.models.gguf.description import write_description, write_tokenizer
from baton.shared.models.gguf.files import shards
from baton.shared.models.hub import locate_model, locate_tokenizer
from baton.shared.models.launch import LaunchFolder
from baton.shared.models.model_folder import DESCRIPTION, TOKENIZER_FILES, model_files, read_json
from baton.shared.models.overrides import overridden
from baton.shared.models.packed_cache import cache_folder
from baton.shared.options import ModelOptions, PromptOptions

_MANIFEST = "manifest.json"
_CONFIG = re.compile(r"(?<![\w/])config\.json")
_MOST_COPIED_BYTES = 256 << 20  # No tokenizer is this large, but a data set beside it may be.


class _Manifest(msgspec.Struct):
    origin: str
    stamp: Stamp  # of the files that decide the model
    index: CheckpointIndex
    overrides: dict[str, Any]  # which the copy of config.json already has


class Snapshot:
    """Copies of a checkpoint's small files, the shapes of its tensors, and its digest. With the
    packed weights, that is all that a worker needs.

    Configuration, tokenizer and templates are read from `folder`. Only hashing and packing read
    `origin`, which is the checkpoint's own folder or a GGUF model's first file. For such a model,
    the small files are written from its metadata.
    """

    def __init__(self, home: Path, launch: LaunchFolder | None = None) -> None:
        self.launch = launch  # The folder lasts as long as this reference.
        self._manifest = msgspec.json.decode((home / _MANIFEST).read_bytes(), type=_Manifest)
        self.home, self.folder, self.origin = home, home / "files", Path(self._manifest.origin)
        self.checkpoint = Checkpoint(self.origin, self._manifest.index)

    @classmethod
    def of(cls, options: ModelOptions, check: Callable[[Path], object]) -> "Snapshot":
        """Returns this launch's snapshot of a model, and takes it if there is none yet. In that
        case `check` gets the model's folder first, and may raise before weights are downloaded."""
        launch = LaunchFolder.inherited() or LaunchFolder.create()
        tokenizer = options.tokenizer, options.tokenizer_revision
        name = json.dumps([options.model, options.revision, tokenizer, options.overrides])
        with launch.place_for("model", name) as home:
            if not (home / _MANIFEST).exists():
                origin = locate_model(options, weights=False)
                if origin.is_dir() and not options.overrides:  # These may mend what it refuses.
                    check(origin)
                other = locate_tokenizer(options) if any(tokenizer) else origin
                _take(
                    locate_model(options),
                    home,
                    None if other == origin else other,
                    options.overrides,
                )
        return cls(home, launch)

    @classmethod
    def at(cls, home: Path) -> "Snapshot | None":
        """Returns the snapshot that another rank has taken, if that rank is on this host."""
        return cls(home) if (home / _MANIFEST).exists() else None

    def of_other_weights(self, origin: Path, home: Path) -> "Snapshot":
        """Takes a snapshot of another checkpoint, with the same overrides."""
        _take(origin, home, None, self._manifest.overrides)
        return Snapshot(home)

    @contextlib.contextmanager
    def naming_origin(self) -> Iterator[None]:
        """Makes errors about the copies name the files that the user knows."""
        try:
            yield
        except SetupError as error:
            message = str(error).replace(str(self.folder), str(self.origin))
            if self.checkpoint.index.is_gguf:
                message = _CONFIG.sub(lambda _: self.origin.name, message)
            raise SetupError(message) from None

    def digest(self) -> str:
        """Returns the checkpoint's digest, which the launch's first caller computes."""
        path = self.home / "digest"
        with FileLock(path.with_suffix(".lock")):
            if not (path.exists() and path.stat().st_size):
                with self._unchanged(self._manifest.stamp):
                    digest = self._present_digest()
                path.write_text(digest)
            return path.read_text()

    def model_digest(self) -> str:
        """Returns what identifies the model that is computed: the checkpoint and its overrides."""
        if not self._manifest.overrides:
            return self.digest()
        whole = json.dumps([self.digest(), self._manifest.overrides], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(whole.encode())

    @contextlib.contextmanager
    def reading_weights(self) -> Iterator[None]:
        """Wraps the reading of `origin`'s weights, and raises unless they are the snapshot's."""
        before = stamp(self.checkpoint.files)
        if before != self._manifest.stamp:  # The files may only have been touched or copied back.
            exist = all(file.exists() for file in self.checkpoint.files)
            if not exist or self._present_digest() != self.digest():
                raise SetupError(
                    f"The checkpoint in {self.origin} has changed since this launch started, and "
                    "there is no usable packed file of its earlier weights. Put the earlier "
                    "checkpoint back, or start again to serve the new one."
                )
        with self._unchanged(before):
            yield

    def keep(self, packed: Path) -> None:
        """Asks the launch to hold a packed file for as long as it runs."""
        with contextlib.suppress(FileExistsError):
            (self.home / packed.name).symlink_to(packed)

    def _present_digest(self) -> str:
        return checkpoint_digest(self.origin, self.checkpoint.files, cache_folder())

    @contextlib.contextmanager
    def _unchanged(self, expected: Stamp) -> Iterator[None]:
        """Raises if the files end the block with another stamp. That explains any other error."""
        try:
            yield
        finally:
            if stamp(self.checkpoint.files).times != expected.times:
                raise SetupError(
                    f"The checkpoint in {self.origin} changed while it was being loaded. "
                    "Start again once it is complete."
                ) from None


def _take(origin: Path, home: Path, tokenizer: Path | None, overrides: dict[str, Any]) -> None:
    shutil.rmtree(home, ignore_errors=True)  # A worker may have been killed at this step.
    if origin.is_dir():
        before, index = stamp(model_files(origin)), CheckpointIndex.read(origin)
        _copy_all(origin, DESCRIPTION, home / "files")
    else:
        before, model = stamp(shards(origin)), Container.open(origin)
        write_description(model, home / "files")
        index = CheckpointIndex.of_gguf(model)
    if tokenizer:
        _replace_tokenizer(home / "files", tokenizer)
    if overrides:
        config = overridden(read_json(file := home / "files" / "config.json"), overrides)
        file.unlink()  # It may be a link to the checkpoint's own.
        file.write_text(json.dumps(config))
    manifest = _Manifest(str(origin), before, index, overrides)
    (partial := home / "manifest.partial").write_bytes(msgspec.json.encode(manifest))
    partial.replace(home / _MANIFEST)


def _replace_tokenizer(folder: Path, source: Path) -> None:
    for file in _matching(folder, TOKENIZER_FILES):
        file.unlink()
    if source.is_file():
        write_tokenizer(source, folder)
    elif _matching(source, TOKENIZER_FILES):
        _copy_all(source, TOKENIZER_FILES, folder)
    else:
        raise SetupError(f"--tokenizer: {source} holds no tokenizer.")


def _matching(folder: Path, patterns: list[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _copy_all(source: Path, patterns: list[str], folder: Path) -> None:
    for file in _matching(source, patterns):
        _copy(file, folder / file.relative_to(source))


def _copy(file: Path, copy: Path) -> None:
    """Copies a file. One that is too large or unreadable is linked, so that it matters only if it
    turns out to be needed."""
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.stat().st_size <= _MOST_COPIED_BYTES and os.access(file, os.R_OK):
            shutil.copyfile(file, copy)
        else:
            copy.symlink_to(file.absolute())
    except OSError as error:
        raise SetupError(
            f"Cannot copy {file} to {copy.parent}: {error.strerror}. TMPDIR chooses the folder."
        ) from None


def with_kept_files(options: PromptOptions) -> PromptOptions:
    """Under `baton up`, points --chat-template and --generation-config at copies of the files as
    the launch's first worker found them."""
    if not (launch := LaunchFolder.inherited()):
        return options

    def kept(file: Path) -> Path | None:
        with launch.place_for("file", str(file)) as folder:
            if not folder.exists() and os.path.isfile(file):
                _copy(file, folder / file.name)
            return folder / file.name if folder.exists() else None

    if options.chat_template and (copy := kept(Path(options.chat_template))):
        options = replace(options, chat_template=str(copy))
    if options.generation_config not in ("auto", "vllm") and (
        copy := kept(Path(options.generation_config).expanduser() / "generation_config.json")
    ):
        options = replace(options, generation_config=str(copy.parent))
    return options
