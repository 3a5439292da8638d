"""Finds a rank's packed weights in the cache, and packs those that are missing or damaged."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from baton.shared.errors import SetupError
from baton.shared.models.hashing import short_hash
from baton.shared.models.packed_cache import cache_folder, note_use, remove_superseded
from baton.shared.models.packed_file import PackedFile, open_packed, write_packed
from baton.shared.models.packed_index import UnusableFileError
from baton.shared.models.packing import PackTask, pack
from baton.shared.models.snapshot import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedWeights:
    """One packed file of one rank. `threads`, `memory` and `check` are as for `packing.pack`."""

    snapshot: Snapshot
    tasks: Sequence[PackTask]
    variant: str  # the precision, the back end's layout, the rank and the part, for the file's name
    threads: int
    memory: int
    writable: bool
    check: Callable[[], None]

    def map(self) -> tuple[Path, PackedFile]:
        """Maps the file that holds the tasks' tensors, and gives its path too. The name stands
        for the contents, so a file is never replaced by other weights."""
        recipe = [(t.keys, t.encoding, len(t.sources), t.sources[0].shape) for t in self.tasks]
        folder = cache_folder()
        try:
            key = short_hash(self.snapshot.model_digest(), recipe)
            path = folder / f"{key}-{self.variant}.packed"
            self.snapshot.keep(path)
            packed = self._open_or_pack(path)
        except OSError as error:
            raise SetupError(
                f"Cannot keep {self._size / 1e9:.1f} GB of packed weights in {folder}: "
                f"{error.strerror}. Set BATON_CACHE_DIR to another folder, or make room with "
                "baton cache prune."
            ) from None
        note_use(path)
        return path, packed

    @property
    def _size(self) -> int:
        return sum(task.size for task in self.tasks)

    def _open_or_pack(self, path: Path) -> PackedFile:
        """If the file is missing or damaged, one process packs it while the others wait."""
        with contextlib.suppress(FileNotFoundError, UnusableFileError):
            return open_packed(path, self.writable)
        with FileLock(path.with_suffix(".lock")):
            try:
                return open_packed(path, self.writable)  # Another process may have packed it.
            except UnusableFileError as problem:
                log.warning("%s %s, so the weights are packed again", path, problem)
            except FileNotFoundError:
                pass
            self._pack(path)
            try:
                return open_packed(path, self.writable)
            except UnusableFileError as problem:
                raise SetupError(
                    f"{path} {problem} just after it was written. Check the disk, or set "
                    "BATON_CACHE_DIR to another folder."
                ) from None

    def _pack(self, path: Path) -> None:
        origin, digest = self.snapshot.origin, self.snapshot.digest()
        with write_packed(path, origin, digest) as writer, self.snapshot.reading_weights():
            log.info("Packing %.2f GB of weights, once", self._size / 1e9)
            remove_superseded(path.parent, origin, digest)
            # Version 1 of the same weights has no checksum, so it cannot be used.
            earlier = short_hash(str(origin), [task.keys[0] for task in self.tasks])
            path.with_name(f"{earlier}-{self.variant}.packed").unlink(missing_ok=True)
            _check_room(path.parent, self._size)
            pack(self.tasks, writer, self.threads, self.memory, self.check)


def _check_room(folder: Path, size: int) -> None:
    """Fails now if the disk would fill up later. Some network file systems report no sizes, and
    root may use the blocks that are reserved for it."""
    disk = os.statvfs(folder)
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    if disk.f_blocks and free < size:
        raise OSError(errno.ENOSPC, f"its disk has only {free / 1e9:.1f} GB free")
