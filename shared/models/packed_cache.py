"""The folder of packed files: what it holds, and what may be removed. Loads no torch."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from baton.shared.models.digests import SourceRecord, read_record
from baton.shared.models.holds import claimed, remove_unless_held
from baton.shared.models.packed_index import PackedIndex, UnusableFileError, read_index

State = Literal["current", "stale", "orphaned"]
_OURS = "[0-9a-f]" * 16  # How the names of Baton's files start. The folder may hold others.


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BATON_CACHE_DIR") or home / "baton").absolute()


@dataclass(frozen=True)
class CachedFile:
    """A packed file, or the part of one that a process is writing or has left behind."""

    path: Path
    size: int
    last_used: float  # when a worker last started on it
    in_use: bool
    state: State
    source: str | None  # the checkpoint's folder, if the file can be read
    digest: str | None

    def remove(self) -> bool:
        """Removes the file unless it is in use. Returns whether it is gone."""
        return remove_unless_held(self.path)


def note_use(path: Path) -> None:
    """Records that a worker starts on a packed file. Access times would not do, because many
    systems keep none and listing the cache changes them."""
    with contextlib.suppress(OSError):
        path.with_suffix(".used").touch()


def cached_files(folder: Path) -> list[CachedFile]:
    """Returns the folder's packed files, from the least to the most recently used."""
    records = [record for path in _ours(folder, "source") if (record := read_record(path))]
    found = []
    for path in _ours(folder, "packed", "partial"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            found.append(_describe(path, records))
    return sorted(found, key=lambda file: file.last_used)


def _describe(path: Path, records: Sequence[SourceRecord]) -> CachedFile:
    status, marker = path.stat(), path.with_suffix(".used")
    last_used = marker.stat().st_mtime if marker.exists() else status.st_mtime
    with claimed(path) as free:
        in_use = not free
    try:
        with path.open("rb") as file:
            index = read_index(file)
    except UnusableFileError:
        return CachedFile(path, status.st_size, last_used, in_use, "stale", None, None)
    state, source = _state(index, records)
    if index.name != path.name:
        state = "stale"
    return CachedFile(path, status.st_size, last_used, in_use, state, source, index.digest)


def _state(index: PackedIndex, records: Sequence[SourceRecord]) -> tuple[State, str]:
    """Copies of a checkpoint share a packed file, which is current while any of them is."""
    copies = [record for record in records if record.digest == index.digest]
    for record in copies:
        if record.is_current:
            return "current", record.folder
    for folder in (index.source, *(record.folder for record in copies)):
        if os.path.exists(folder):  # A GGUF model's source is a file.
            return "stale", folder
    return "orphaned", index.source


def remove_superseded(folder: Path, source: Path, digest: str) -> None:
    """Removes the files that were packed from other contents of `source`, and those that a process
    left half written. Files that are in use stay."""
    with contextlib.suppress(OSError):  # The files may be another user's.
        for file in cached_files(folder):
            replaced = file.source == str(source) and file.digest != digest
            # An empty file may be one that another rank has just made and is about to hold.
            unfinished = file.path.suffix == ".partial" and file.size > 0
            if unfinished or (replaced and file.state == "stale"):
                file.remove()


def remove_leftovers(folder: Path) -> None:
    """Removes the small files that belong to no packed file."""
    digests = {file.digest for file in cached_files(folder)}
    for path in _ours(folder, "digest"):  # Version 1 of the packed file kept these.
        path.unlink(missing_ok=True)
    for path in _ours(folder, "source", "used", "lock"):
        record = read_record(path.with_suffix(".source"))
        if path.with_suffix(".packed").exists() or (record and record.digest in digests):
            continue
        lock = path.with_suffix(".lock")
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0):
            path.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _ours(folder: Path, *suffixes: str) -> Iterator[Path]:
    for suffix in suffixes:
        yield from sorted(folder.glob(f"{_OURS}*.{suffix}"))
