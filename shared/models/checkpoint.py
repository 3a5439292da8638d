"""A checkpoint's tensors, read one at a time."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models import tensor_names
from baton.shared.models.gguf import names as gguf_names
from baton.shared.models.gguf import tensors as gguf_tensors
from baton.shared.models.gguf.container import Container
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.model_folder import ascend_descriptions, model_files, weight_files
from baton.shared.models.smoothed_norms import with_smoothed_norms
from baton.shared.models.stored_tensor import StoredTensor
from baton.shared.models.weight_file import WeightFile

log = logging.getLogger(__name__)

_FLOATS = ("F64", "F32", "BF16", "F16")


@dataclass(frozen=True)
class CheckpointIndex:
    """All that is known of a checkpoint before its weights are read, as plain data."""

    files: tuple[str, ...]  # those that decide the model, relative to its folder
    tensors: dict[str, StoredTensor]  # under the names of tensor_names.py
    is_gguf: bool = False

    @classmethod
    def of_gguf(cls, model: Container) -> "CheckpointIndex":
        tensors = gguf_names.named(model)
        gguf_tensors.report_rounding(tensors.values())
        return cls(tuple(file.name for file in model.files), tensors, is_gguf=True)

    @classmethod
    def read(cls, folder: Path) -> "CheckpointIndex":
        def relative(paths: list[Path]) -> tuple[str, ...]:
            return tuple(str(path.relative_to(folder)) for path in paths)

        def view(stored: StoredTensor) -> Tensor:
            return files[stored.file].view(stored)

        if (folder / "adapter_config.json").exists():
            log.warning("The adapter in %s is not applied. Merge it into the weights.", folder)
        files = {name: WeightFile(folder, name) for name in relative(weight_files(folder))}
        stored = (tensor for file in files.values() for tensor in file.contents())
        from_ascend = bool(ascend_descriptions(folder))
        tensors = tensor_names.named(stored, from_ascend)
        if from_ascend:
            tensors = with_smoothed_norms(tensors, view)
        return cls(relative(model_files(folder)), tensors)


class Checkpoint:
    """The tensors in a folder's weight files, or in the GGUF model whose first file is `origin`.
    Making it reads only their headers, and with an `index` it touches no file at all."""

    def __init__(self, origin: Path, index: CheckpointIndex | None = None) -> None:
        if not index and origin.is_file():
            index = CheckpointIndex.of_gguf(Container.open(origin))
        self.index = index or CheckpointIndex.read(origin)
        self.origin, self.folder = origin, origin.parent if self.index.is_gguf else origin
        self._used: set[str] = set()
        self._hidden: str | None = None
        self._readers = {name: WeightFile(self.folder, name) for name in self.index.files}

    @property
    def files(self) -> list[Path]:
        """The files that decide what the model computes."""
        return [self.folder / name for name in self.index.files]

    @property
    def float_type(self) -> str:
        """The type that transformers computes in if config.json names none: the first weight's."""
        types = (tensor.dtype for tensor in self.index.tensors.values())
        first = next((dtype for dtype in types if dtype in _FLOATS), None)
        return "float32" if first in ("F32", "F64") else "bfloat16"

    def __contains__(self, name: str) -> bool:
        return name in self.index.tensors and name != self._hidden

    def without(self, name: str) -> "Checkpoint":
        """Returns a view of the same files that lacks one tensor."""
        view = copy.copy(self)
        view._hidden = name
        return view

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).part_shape

    def dtype(self, name: str) -> str:
        return self._stored(name).dtype

    def tensor(self, name: str, *shape: int, dtypes: Sequence[str] | None = _FLOATS) -> LazyTensor:
        """Returns a tensor without reading it, after checking its shape and its type. It carries
        its name in the file, so a packed file's keys say where its weights came from."""
        stored = self._stored(name)
        if stored.part_shape != shape:
            part = f", which makes {name} {list(stored.part_shape)}" if stored.rows else ""
            raise SetupError(
                f"The tensor {stored.name} has shape {list(stored.shape)}{part}, "
                f"but config.json implies {list(shape)}."
            )
        self._used.add(name)
        if self.index.is_gguf:
            return gguf_tensors.lazy_tensor(self.folder / stored.file, stored)
        if dtypes and stored.dtype not in dtypes:
            raise SetupError(f"The tensor {stored.name} has the unsupported type {stored.dtype}.")
        return LazyTensor(stored.name, shape, lambda: self.view(name))

    def view(self, name: str) -> Tensor:
        """Returns a tensor that maps its file, so only the parts that are used are read."""
        stored = self._stored(name)
        if self.index.is_gguf:
            return self.tensor(name, *stored.shape).read()
        return stored.part_of(self._readers[stored.file].view(stored))

    def check_all_used(self, except_layers: range) -> None:
        """Refuses a checkpoint with a tensor that nothing has asked for."""
        optional = "mtp.", *(f"model.layers.{number}." for number in except_layers)
        for name, stored in self.index.tensors.items():
            if name not in self._used and not name.startswith(optional):
                raise SetupError(
                    f"{self.origin}: the tensor {stored.name} has no place in the model that the "
                    "file's metadata describes."
                )

    def check_finite(self, check: Callable[[], None]) -> None:
        """Reads every unquantised tensor that has been asked for, and refuses NaN and infinity.
        `check` is called before each, and may raise to give up."""
        try:
            for name in sorted(self._used):
                check()
                if (stored := self._stored(name)).dtype not in _FLOATS:
                    continue
                values = self.tensor(name, *stored.part_shape).read()
                if values.numel() and not all(end.isfinite() for end in values.aminmax()):
                    raise SetupError(f"The tensor {stored.name} holds NaN or infinity.")
        finally:
            self.release()

    def release(self) -> None:
        """Frees the memory that reading has left in use."""
        for reader in self._readers.values():
            reader.release()

    def _stored(self, name: str) -> StoredTensor:
        if name not in self:
            raise SetupError(f"The checkpoint in {self.origin} lacks the tensor {name}.")
        return self.index.tensors[name]
