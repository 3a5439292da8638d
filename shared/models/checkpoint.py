"""A safetensors checkpoint, read one tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.hub import weight_files
from baton.shared.models.lazy_tensor import LazyTensor

_FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """The tensors in a folder's safetensors files. Making it reads only their headers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._weight_files = weight_files(folder)
        self._entries: dict[str, _Entry] = {}
        for file in self._weight_files:
            try:
                with safe_open(file, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118 (a shard is no mapping)
                        part = shard.get_slice(name)
                        self._entries[name] = _Entry(file, (*part.get_shape(),), part.get_dtype())
            except (OSError, SafetensorError) as error:
                raise SetupError(f"Cannot read the weights in {file}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def dtype(self, name: str) -> str:
        return self._entry(name).dtype

    def tensor(self, name: str, *shape: int, dtypes: Sequence[str] | None = _FLOATS) -> LazyTensor:
        """Returns a tensor without reading it, after checking its shape and its type."""
        self._check(name, shape, dtypes)
        return LazyTensor(name, shape, lambda: self._read(name))

    def stack(self, name: str, count: int, *shape: int) -> list[LazyTensor]:
        """Returns the `count` slices of a tensor that is stacked over experts, without reading
        them."""
        self._check(name, (count, *shape), _FLOATS)

        def part(index: int) -> LazyTensor:
            return LazyTensor(name, shape, lambda: self._read(name, index))

        return [part(index) for index in range(count)]

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise SetupError(f"The checkpoint in {self.folder} lacks the tensor {name}.")
        return self._entries[name]

    def _check(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] | None) -> None:
        entry = self._entry(name)
        if entry.shape != shape:
            raise SetupError(
                f"The tensor {name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if dtypes and entry.dtype not in dtypes:
            raise SetupError(f"The tensor {name} has the unsupported type {entry.dtype}.")

    def _read(self, name: str, index: int | None = None) -> Tensor:
        with safe_open(self._entries[name].file, "pt") as shard:
            tensor: Tensor = (
                shard.get_tensor(name) if index is None else shard.get_slice(name)[index]
            )
        return tensor

    def _files(self) -> list[Path]:
        return [self.folder / "config.json", *self._weight_files]

    def stamp(self) -> str:
        """Returns a hash of the files' names, sizes and times, which is quick and changes with
        them."""
        stats = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self._files()
        ]
        return xxhash.xxh3_128_hexdigest(repr(stats).encode())

    def digest(self) -> str:
        """Returns a hash of the files' contents, which is slow but the same on every machine."""
        digest = xxhash.xxh3_128()
        for file in self._files():
            with file.open("rb") as stream:
                while piece := stream.read(1 << 20):
                    digest.update(piece)
        return digest.hexdigest()
