"""The files of the prefix cache on disk. Several workers may use one folder without a lock.

docs/formats.md has the format. All calls block, so they belong on threads.
"""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from baton.shared.errors import SetupError
from baton.shared.kv.store import empty_buffer

log = logging.getLogger(__name__)

VERSION = 1
_HEADER = b"BATONKV\0" + VERSION.to_bytes(8, "little")
_CHECKSUM_BYTES = 16
_SCANS = 32  # A worker measures the folder this often while it writes as much as the limit.
_LEFT_FREE = 256 << 20  # on the file system


class DamagedEntryError(Exception):
    """An entry cannot be read, or is not what was written."""


class EntryFolder:
    """A file's modification time says when it was last used, and the oldest go first."""

    def __init__(self, parent: Path, limit: int) -> None:
        self.path = parent / f"kv-v{VERSION}-user{os.getuid()}"
        self._limit = limit
        self._room = 0  # the bytes that it may write before it measures again
        self._is_failing = False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._check_privacy()
        except OSError as error:
            raise SetupError(f"--prefix-cache-dir cannot be used: {error}.") from None

    def _check_privacy(self) -> None:
        """If the folder is removed, another user may make one of the same name."""
        found = self.path.lstat()
        if found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(
                f"{self.path} must be a folder that only you can open, because it reveals "
                "prompts. Remove it, or choose another folder"
            )

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Notes a use of an entry, and returns whether it exists."""
        try:
            os.utime(self._file(key), ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def read(self, key: bytes, sizes: Sequence[int]) -> Iterator[memoryview]:
        """Yields an entry's pieces, each after its check. A damaged entry is removed."""
        try:
            self._check_privacy()
            with self._file(key).open("rb") as file:
                if file.read(len(_HEADER)) != _HEADER:
                    raise DamagedEntryError("its header is wrong")
                for number, size in enumerate(sizes):
                    expected, piece = file.read(_CHECKSUM_BYTES), empty_buffer(size)
                    if file.readinto(piece) != size or _checksum(key, number, piece) != expected:
                        raise DamagedEntryError("its checksum does not match")
                    yield piece
        except FileNotFoundError:
            raise DamagedEntryError("it has been evicted") from None
        except (OSError, DamagedEntryError) as error:
            log.warning("The prefix cache drops %s: %s", self._file(key), error)
            with contextlib.suppress(OSError):
                self._file(key).unlink()
            raise DamagedEntryError(str(error)) from None

    def write(self, key: bytes, pieces: Sequence[memoryview], used_ns: int) -> bool:
        """Returns whether the entry was written. It appears whole or not at all."""
        size = len(_HEADER) + sum(_CHECKSUM_BYTES + len(piece) for piece in pieces)
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)  # It may have been removed.
            self._check_privacy()
            if size > self._room:
                self._room = self._make_room(size)
            self._write(key, pieces, used_ns)
        except OSError as error:
            if not self._is_failing:
                log.warning("The prefix cache cannot write to %s: %s", self.path, error)
            self._is_failing, self._room = True, 0
            return False
        self._is_failing, self._room = False, self._room - size
        return True

    def clear(self) -> None:
        """Removes every entry, whichever worker wrote it."""
        for file in self.path.glob("*.kv"):
            file.unlink(missing_ok=True)

    def _write(self, key: bytes, pieces: Sequence[memoryview], used_ns: int) -> None:
        handle, name = tempfile.mkstemp(".part", dir=self.path)
        try:
            with open(handle, "wb") as file:
                file.write(_HEADER)
                for number, piece in enumerate(pieces):
                    file.writelines((_checksum(key, number, piece), piece))
            os.utime(name, ns=(used_ns, used_ns))
            os.replace(name, self._file(key))
        finally:
            Path(name).unlink(missing_ok=True)

    def _make_room(self, size: int) -> int:
        """Evicts files, those that a crash has left included. Returns the room that it has made."""
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(own for _, own, _ in files)
        limit = min(self._limit, used + shutil.disk_usage(self.path).free - _LEFT_FREE)
        if size > limit:
            raise OSError(f"an entry of {size:,} bytes does not fit")
        room = max(size, limit // _SCANS)
        for _, own, name in sorted(files):
            if used + room <= limit:
                break
            Path(name).unlink(missing_ok=True)
            used -= own
        return room

    def _file(self, key: bytes) -> Path:
        return self.path / f"{key.hex()}.kv"


def _checksum(key: bytes, number: int, piece: memoryview) -> bytes:
    digest = xxhash.xxh3_128(key, seed=number)
    digest.update(piece)
    return digest.digest()
