"""Reads one file of weights, in the format of safetensors or of `torch.save`."""

import pickle
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.stored_tensor import StoredTensor

__all__ = ["StoredTensor", "WeightFile"]

# safetensors' names for torch's types, which Baton uses for both formats.
_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}
# Opening a file parses its whole header, which is slow if it lists many experts. But what has been
# read of an open file counts as the process's memory, so it is opened anew after this many bytes.
_BYTES_PER_OPENING = 256 << 20


class WeightFile:
    """A file of weights, which several threads may read. Making it opens nothing."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name, self._path = name, folder / name
        self._state: Mapping[str, Tensor] | None = None
        self._shard: safe_open | None = None
        self._viewed: set[str] = set()  # the tensors that `_shard` has given out
        self._viewed_bytes = 0
        self._loading = threading.Lock()

    def contents(self) -> list[StoredTensor]:
        """Lists the file's tensors without reading their values."""
        if self._path.suffix != ".safetensors":
            return [
                StoredTensor(self._name, name, (*it.shape,), _TYPES.get(it.dtype, str(it.dtype)))
                for name, it in self._state_dict().items()
            ]
        try:
            with safe_open(self._path, "pt") as shard:
                parts = ((name, shard.get_slice(name)) for name in shard.keys())  # noqa: SIM118
                return [
                    StoredTensor(self._name, name, (*part.get_shape(),), part.get_dtype())
                    for name, part in parts
                ]
        except (OSError, SafetensorError) as error:
            raise self._unreadable(str(error)) from None

    def view(self, name: str) -> Tensor:
        """Returns a tensor that maps the file, so only the parts that are used are read."""
        if self._path.suffix != ".safetensors":
            with self._loading:
                if self._state is None:
                    self._state = self._state_dict()
                return self._state[name].detach()
        try:
            with self._loading:
                full = self._viewed_bytes > _BYTES_PER_OPENING and name not in self._viewed
                if self._shard is None or full:
                    self._shard = safe_open(self._path, "pt")
                    self._viewed, self._viewed_bytes = set(), 0
                tensor: Tensor = self._shard.get_tensor(name)
                self._viewed_bytes += 0 if name in self._viewed else tensor.nbytes
                self._viewed.add(name)
        except (OSError, SafetensorError) as error:
            raise self._unreadable(str(error)) from None
        return tensor

    def release(self) -> None:
        """Lets go of the file, which stays open or loaded from one `view` to the next."""
        with self._loading:
            self._state = self._shard = None

    def _state_dict(self) -> Mapping[str, Tensor]:
        """`weights_only` keeps the file from running code. Only torch's zip format can be mapped;
        the older one is read whole."""
        mapped = zipfile.is_zipfile(self._path)
        try:
            state = torch.load(self._path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise self._unreadable("it is damaged, or holds more than tensors.") from None
        except Exception as error:  # A damaged pickle can raise anything.
            raise self._unreadable(str(error).partition("\n")[0] or "it is cut short.") from None
        if not isinstance(state, Mapping):
            raise self._unreadable("it is no state dict.")
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def _unreadable(self, reason: str) -> SetupError:
        """A clone without Git LFS leaves short text files in place of the weights."""
        if self._path.is_file() and self._path.stat().st_size < 1024:
            reason += " The file is tiny. If it is a Git LFS pointer, run `git lfs pull`."
        return SetupError(f"Cannot read the weights in {self._path}: {reason}")
