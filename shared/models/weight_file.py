"""Reads one file of weights, in the format of safetensors or of `torch.save`."""

import json
import math
import pickle
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.stored_tensor import StoredTensor

# By safetensors' names, which Baton uses for both formats.
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class WeightFile:
    """A file of weights, which several threads may read. Making it opens nothing."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name, self._path = name, folder / name
        self._state: Mapping[str, Tensor] | None = None
        self._loading = threading.Lock()

    def contents(self) -> list[StoredTensor]:
        """Lists the file's tensors without reading their values."""
        if self._path.suffix != ".safetensors":
            return [
                StoredTensor(self._name, name, (*it.shape,), _NAMES.get(it.dtype, str(it.dtype)))
                for name, it in self._state_dict().items()
            ]
        try:
            # safetensors checks the file, but does not say where the tensors lie.
            with safe_open(self._path, "np") as checked, self._path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                entries, start = [(name, header[name]) for name in checked.keys()], file.tell()  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise self._unreadable(str(error)) from None
        return [
            StoredTensor(
                self._name, name, (*it["shape"],), it["dtype"], offset=start + it["data_offsets"][0]
            )
            for name, it in entries
        ]

    def view(self, stored: StoredTensor) -> Tensor:
        """Returns a whole tensor that maps the file, so only the parts that are used are read.

        Each tensor has a mapping of its own, which ends with it. safetensors would map the whole
        file for writing, and Linux refuses that for a file that is larger than its memory.
        """
        if stored.offset is None:
            with self._loading:
                if self._state is None:
                    self._state = self._state_dict()
                return self._state[stored.name].detach()
        if not (dtype := _TYPES.get(stored.dtype)):
            raise SetupError(f"The tensor {stored.name} has the unsupported type {stored.dtype}.")
        size = math.prod(stored.shape) * dtype.itemsize
        try:
            data = np.memmap(self._path, np.uint8, "c", stored.offset, (size,))
        except (OSError, ValueError) as error:
            raise self._unreadable(str(error)) from None
        return torch.from_numpy(data).view(dtype).view(stored.shape)

    def release(self) -> None:
        """Lets go of a file from `torch.save`, which stays loaded from one `view` to the next."""
        with self._loading:
            self._state = None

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
