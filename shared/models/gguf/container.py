"""A GGUF model's files, checked as a whole. Loads no torch."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from baton.shared.errors import SetupError
from baton.shared.models.gguf.architectures import Config
from baton.shared.models.gguf.config import config_of
from baton.shared.models.gguf.files import shards
from baton.shared.models.gguf.header import Header, TensorInfo, is_readable
from baton.shared.models.gguf.metadata import Metadata

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Container:
    """The headers of a model's shards. The first one has the metadata."""

    files: list[Path]
    metadata: Metadata
    tensors: dict[str, tuple[Path, TensorInfo]]
    config: Config  # as config.json would have it

    @classmethod
    def open(cls, first_shard: Path) -> "Container":
        files = shards(first_shard)
        return cls.of(files, [_checked_against_size(file) for file in files])

    @classmethod
    def of(cls, files: list[Path], headers: list[Header]) -> "Container":
        """Checks the shards' headers. It reads no file, so they need not be on this machine."""
        tensors: dict[str, tuple[Path, TensorInfo]] = {}
        for number, (file, header) in enumerate(zip(files, headers, strict=True)):
            _check_place(Metadata(header.metadata, str(file)), number, len(files))
            for tensor in header.tensors:
                if tensor.name in tensors:
                    raise SetupError(f"Cannot read {file}: it repeats the tensor {tensor.name}.")
                tensors[tensor.name] = file, tensor
        metadata = Metadata(headers[0].metadata, str(files[0]))
        if (stated := metadata.get("split.tensors.count", int, 0)) not in (0, len(tensors)):
            raise SetupError(
                f"{files[0]} says that the model has {stated} tensors, but its files hold "
                f"{len(tensors)}. They may be shards of different models."
            )
        config = config_of(metadata, tensors)
        _check_types(tensors.values())
        return cls(files, metadata, tensors, config)

    @staticmethod
    def metadata_of(first_shard: Path) -> Metadata:
        """Reads only the metadata, so the file may end after its header."""
        return Metadata(_header(first_shard)[0].metadata, str(first_shard))


def read_bytes(file: Path, offset: int, size: int) -> NDArray[np.uint8]:
    """Reads a part of a file. Unlike a mapping, this keeps no pages in the process's memory, and a
    file that has shrunk is an error and not a signal."""
    data = np.empty(size, np.uint8)
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            count = stream.readinto(data.data)
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None
    if count != size:
        raise SetupError(f"Cannot read {file}: it is cut short. Download it again.")
    return data


def _header(file: Path) -> tuple[Header, int]:
    """Returns a file's header and its size."""
    try:
        with file.open("rb") as stream:
            header = Header.parse(iter(partial(stream.read, _CHUNK_BYTES), b""), str(file))
            return header, os.fstat(stream.fileno()).st_size
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None


def _checked_against_size(file: Path) -> Header:
    header, size = _header(file)
    tensors = sorted(header.tensors, key=lambda tensor: tensor.offset)
    for tensor, following in itertools.pairwise(tensors):
        if tensor.offset + tensor.size > following.offset:
            raise SetupError(
                f"Cannot read {file}: its header is damaged: the tensors {tensor.name} and "
                f"{following.name} overlap. Download it again."
            )
    if cut := [tensor for tensor in tensors if tensor.offset + tensor.size > size]:
        raise SetupError(
            f"Cannot read {file}: it is cut short. It has {size:,} of "
            f"{cut[-1].offset + cut[-1].size:,} bytes, so the tensor {cut[0].name} runs past its "
            "end. Download it again."
        )
    return header


def _check_types(tensors: Iterable[tuple[Path, TensorInfo]]) -> None:
    """Refuses a type that cannot be read. Only DeepSeek-V4's tables of experts may be integers."""
    weights = (each for each in tensors if not _is_table(each[1]))
    for dtype, (file, tensor) in {each[1].dtype: each for each in weights}.items():
        if not is_readable(dtype):
            raise SetupError(
                f"{file}: the tensor {tensor.name} has the unsupported type {dtype}. Use another "
                "variant, such as Q4_K_M."
            )


def _is_table(tensor: TensorInfo) -> bool:
    return tensor.dtype == "I32" and tensor.name.endswith(".ffn_gate_tid2eid.weight")


def _check_place(metadata: Metadata, number: int, count: int) -> None:
    """Checks that a file is the shard that its name says. A merged file has a count of 0."""
    stated = metadata.get("split.no", int, 0), metadata.get("split.count", int, 0) or 1
    if stated != (number, count):
        raise SetupError(
            f"{metadata.source} is shard {stated[0] + 1} of {stated[1]}, but its name says "
            f"{number + 1} of {count}. Shards must keep their names, which end like "
            "-00001-of-00002.gguf."
        )
