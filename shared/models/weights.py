"""The interface through which a model family asks for its weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.linear import SplitLinear
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor, rows_of
from baton.shared.models.packing import PackTask
from baton.shared.models.quantized import Scheme
from baton.shared.ops.interface import Backend, Matrices, MatrixFormat
from baton.shared.parallel.layout import RankInfo

ALIGNMENT = 16  # Kernels work on whole vectors.
# The most inputs that share an int8 scale. Larger groups are faster and smaller ones more accurate.
# Stacks of matrices, which are mostly experts, are most of the arithmetic, and single matrices,
# such as attention's, most of the error.
EXPERT_GROUP, DENSE_GROUP = 256, 64


@dataclass(frozen=True)
class Precision:
    """The types that a model computes in. Its string is part of the packed file's name."""

    dtype: torch.dtype  # of the KV cache, and of the matrices unless they are quantised
    quantized: bool

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + ("-w8a8" if self.quantized else "")


class Weights:
    """Hands out one rank's weights, in a back end's layout.

    A model is built twice. The first time `packed` is None: every tensor's name and shape is
    checked, `pack_tasks` collects how to pack it, and the model gets placeholders. The second time
    it gets the tensors of the packed file.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheme: Scheme,
        precision: Precision,
        backend: Backend,
        rank_info: RankInfo,
        packed: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.rank_info = rank_info
        self.device = torch.device("cpu") if packed is None else backend.device
        self.pack_tasks: dict[str, PackTask] = {}
        self._scheme = scheme
        self._precision = precision
        self._backend = backend
        self._packed = packed

    def vector(self, name: str, size: int) -> Tensor:
        """Returns a vector, such as a norm's weight, in fp32."""
        return self._plain(self.checkpoint.tensor(name, size), torch.float32)

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """Returns this rank's shard of the columns of an embedding table."""
        whole, shard = (
            self.checkpoint.tensor(name, rows, width),
            self.rank_info.tp_group.shard(width),
        )
        source = replace(
            whole, shape=(rows, len(shard)), read=lambda: whole.read()[:, shard.start : shard.stop]
        )
        return self._plain(source, self._precision.dtype)

    def split_linear(self, name: str, outputs: int, inputs: int) -> SplitLinear:
        """Returns a linear layer whose outputs are divided among the replica's ranks."""
        group = self.rank_info.tp_group
        shard = rows_of(self.projection(name, outputs, inputs), group.shard(outputs))
        return SplitLinear(self.matrices([shard]), group, outputs)

    def linear(self, name: str, outputs: int, inputs: int, exact: bool = False) -> Matrices:
        """Returns a linear layer's whole matrix, which every rank holds."""
        return self.matrices([self.projection(name, outputs, inputs)], exact=exact)

    def projection(self, name: str, outputs: int, inputs: int) -> LazyTensor:
        """Returns a linear layer's weight unread, to be sliced or joined and passed to
        `matrices`."""
        return self._scheme(self.checkpoint, name, outputs, inputs)

    def matrices(
        self,
        sources: Sequence[LazyTensor],
        gated: bool = False,
        exact: bool = False,
        kept: Sequence[int] | None = None,
    ) -> Matrices:
        """Returns a stack of packed matrices.

        An `exact` matrix stays in fp32 whatever the precision, as a router's must. A rank may hold
        only the `kept` matrices of the stack, but the format is chosen from all of them.
        """
        form = self._format(sources, gated, exact)
        parts = ["data", "scales", "bias"][: 1 + (form.dtype == torch.int8) + (not form.rotated)]
        keys = [f"{sources[0].name}:{part}" for part in parts]
        sources = sources if kept is None else [sources[number] for number in kept]

        backend = self._backend  # Through `self`, a cycle would keep the file mapped and held.

        def pack(source: LazyTensor) -> list[Tensor]:
            stored = None if form.rotated else source.read_int8
            return backend.pack((stored or source.read)(), form)

        size = len(sources) * math.prod(sources[0].shape) * form.dtype.itemsize
        self.pack_tasks[keys[0]] = PackTask(
            keys, sources, pack, repr(form), size, stacked=True, divisible=not gated
        )
        return Matrices(form, *map(self._get, keys))

    def _format(self, sources: Sequence[LazyTensor], gated: bool, exact: bool) -> MatrixFormat:
        rows, inputs = sources[0].shape
        if inputs % ALIGNMENT:
            raise SetupError(f"{sources[0].name} has width {inputs}, no multiple of {ALIGNMENT}.")
        outputs = rows // 2 if gated else rows
        if exact or not (self._precision.quantized or any(each.quantized for each in sources)):
            return MatrixFormat(
                outputs, inputs, torch.float32 if exact else self._precision.dtype, gated
            )
        group = EXPERT_GROUP if len(sources) > 1 else DENSE_GROUP
        as_stored = all(source.read_int8 for source in sources)
        return MatrixFormat(outputs, inputs, torch.int8, gated, group, rotated=not as_stored)

    def _plain(self, source: LazyTensor, dtype: torch.dtype) -> Tensor:
        size = math.prod(source.shape) * dtype.itemsize
        self.pack_tasks[source.name] = PackTask(
            [source.name], [source], lambda piece: [piece.read().to(dtype)], str(dtype), size
        )
        return self._get(source.name)

    def _get(self, key: str) -> Tensor:
        if self._packed is None:
            return torch.empty(0)
        return self._packed[key].to(self._backend.device)
