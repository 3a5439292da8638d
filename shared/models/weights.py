"""How a model asks for its weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint, Source
from baton.shared.models.packed_file import PackedWriter
from baton.shared.ops.interface import Backend, Matrices, MatrixFormat

ALIGNMENT = 16  # Kernels work on whole vectors.
# Inputs that share an int8 scale. Experts are most of the arithmetic, and attention's matrices
# most of the error.
EXPERT_GROUP, DENSE_GROUP = 256, 64


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the KV cache, and of the matrices unless they are quantised
    quantized: bool

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + ("-w8a8" if self.quantized else "")


@dataclass(frozen=True)
class Recipe:
    size: int  # in bytes, near enough
    write: Callable[[PackedWriter], None]


class Weights:
    """A model is built twice. The first time `packed` is None: every tensor's name and shape is
    checked, `recipes` says how to pack it, and the model gets placeholders."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: Precision,
        backend: Backend,
        packed: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.recipes: dict[str, Recipe] = {}
        self._precision = precision
        self._backend = backend
        self._packed = packed

    def vector(self, name: str, size: int) -> Tensor:
        return self._plain(self.checkpoint.tensor(name, size), torch.float32)

    def table(self, name: str, rows: int, width: int) -> Tensor:
        return self._plain(self.checkpoint.tensor(name, rows, width), self._precision.dtype)

    def linear(self, name: str, outputs: int, inputs: int, exact: bool = False) -> Matrices:
        return self.matrices([self.projection(name, outputs, inputs)], exact=exact)

    def projection(self, name: str, outputs: int, inputs: int) -> Source:
        return self.checkpoint.tensor(f"{name}.weight", outputs, inputs)

    def matrices(
        self, sources: Sequence[Source], gated: bool = False, exact: bool = False
    ) -> Matrices:
        """An `exact` matrix stays in fp32 whatever the precision, as a router must."""
        rows, inputs = sources[0].shape
        if inputs % ALIGNMENT:
            raise SetupError(f"{sources[0].name} has width {inputs}, no multiple of {ALIGNMENT}.")
        dtype = torch.int8 if self._precision.quantized else self._precision.dtype
        dtype = torch.float32 if exact else dtype
        group = EXPERT_GROUP if len(sources) > 1 else DENSE_GROUP
        form = MatrixFormat(rows // 2 if gated else rows, inputs, dtype, gated, group)
        key = f"{sources[0].name}:matrices"

        def write(writer: PackedWriter) -> None:
            all_scales: list[Tensor] = []

            def pieces() -> Iterator[Tensor]:
                for source in sources:
                    data, scales = self._backend.pack(source.read(), form)
                    all_scales.extend([] if scales is None else [scales[None]])
                    yield data[None]

            writer.add(key, pieces())
            writer.add(f"{key}:scales", all_scales)

        self.recipes[key] = Recipe(len(sources) * rows * inputs * dtype.itemsize, write)
        scales = self._get(f"{key}:scales") if dtype == torch.int8 else None
        return Matrices(form, self._get(key), scales)

    def _plain(self, source: Source, dtype: torch.dtype) -> Tensor:
        self.recipes[source.name] = Recipe(
            math.prod(source.shape) * dtype.itemsize,
            lambda writer: writer.add(source.name, [source.read().to(dtype)]),
        )
        return self._get(source.name)

    def _get(self, key: str) -> Tensor:
        if self._packed is None:
            return torch.empty(0)
        return self._packed[key].to(self._backend.device)
