"""A checkpoint's digest, and the records that save computing it at every start. Loads no torch."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from filelock import FileLock

from baton.shared.models.hashing import hash_files, short_hash
from baton.shared.models.model_folder import read_json

VERSION = 1
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 10  # longer than any tick of the clock that dates files to a fraction


class Stamp(NamedTuple):
    """Quick hashes of what the file system says about some files."""

    times: str  # with the sizes, and the change times, which a program cannot set
    inodes: str  # Some network file systems renumber files that have not changed.


class SourceRecord(msgspec.Struct):
    """What a checkpoint's folder held when it was last hashed."""

    version: int
    folder: str
    files: list[str]
    stamp: Stamp
    conclusive: bool  # whether the same stamp proves the same contents
    digest: str

    @property
    def is_current(self) -> bool:
        return stamp(map(Path, self.files)) == self.stamp


def stamp(files: Iterable[Path]) -> Stamp:
    """Returns the stamp of those of the files that exist."""
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            found[file.name] = file.stat()
    times = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items()]
    return Stamp(short_hash(times), short_hash([status.st_ino for status in found.values()]))


def checkpoint_digest(folder: Path, files: Sequence[Path], cache: Path) -> str:
    """Returns a hash of the files' contents, which is the same on every machine. It comes from a
    record in `cache` if that is sure to be right. One process hashes while the others wait."""
    path = cache / f"{short_hash(str(folder))}.source"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache may be read-only.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        record, now = read_record(path), stamp(files)
        if record and record.conclusive and record.stamp == now:
            return record.digest
        conclusive = all(_dates_every_change(file.stat()) for file in files)
        digest = _hash_contents(files)
        record = SourceRecord(VERSION, str(folder), [*map(str, files)], now, conclusive, digest)
        with contextlib.suppress(OSError):
            _write_record(path, record)
        return digest


def _hash_contents(files: Sequence[Path]) -> str:
    """Hashes the files. Only a JSON file's values count, so reformatting it changes nothing."""
    settings = [read_json(file) for file in files if file.suffix == ".json"]
    weights = hash_files([file for file in files if file.suffix != ".json"])
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode() + weights)


def _dates_every_change(status: os.stat_result) -> bool:
    """Whether any other contents would have another change time. A whole second is the mark of a
    coarse clock, or of an image such as SquashFS in which a tool chose the time. A file that was
    written a moment ago could be written again within the same tick."""
    changed = status.st_ctime_ns
    return changed % _SECOND != 0 and time.time_ns() - changed > _CLOCK_TICK


def read_record(path: Path) -> SourceRecord | None:
    """Returns None if the record is missing, damaged or of another version."""
    try:
        line, _, checksum = path.read_bytes().partition(b"\n")
        if checksum != short_hash(line).encode():
            return None
        record = msgspec.json.decode(line, type=SourceRecord)
    except (OSError, msgspec.DecodeError):
        return None
    return record if record.version == VERSION else None


def _write_record(path: Path, record: SourceRecord) -> None:
    line = msgspec.json.encode(record)
    path.write_bytes(line + b"\n" + short_hash(line).encode())
