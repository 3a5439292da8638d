"""The interface through which a model family asks for its weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.embedding import Embedding
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor, bias_of, concatenated, joinable, rows_of
from baton.shared.models.packing import PackTask
from baton.shared.models.precision import Precision, Use
from baton.shared.models.quantized import Scheme
from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.interface import SILU, Activation, Backend, Matrices, MatrixFormat
from baton.shared.parallel.layout import RankInfo

ALIGNMENT = 16  # Kernels work on whole vectors.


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
        self.encodings: set[Encoding] = set()  # of the matrices so far
        self._scheme = scheme
        self._precision = precision
        self._backend = backend
        self._packed = packed

    def vector(self, name: str, size: int) -> Tensor:
        """Returns a vector, such as a norm's weight, in fp32."""
        return self.floats(self.checkpoint.tensor(name, size))

    def floats(self, source: LazyTensor) -> Tensor:
        """Returns a small tensor in fp32."""
        return self._plain(source, torch.float32)

    def ones(self, size: int) -> Tensor:
        """Returns the weight of a norm that has none."""
        return torch.ones(size, device=self.device)

    def embedding(self, name: str, rows: int, width: int, tied: bool = False) -> Embedding:
        return Embedding(self._table(name, rows, width, tied), self.rank_info.tp_group, width)

    def _table(self, name: str, rows: int, width: int, tied: bool) -> Tensor | Matrices:
        """Returns this rank's shard of the columns of an embedding table.

        A table that is kept as its checkpoint encodes it, or in codes, is a whole matrix instead.
        A `tied` head then uses the same packed tensor, unless ranks divide the head.
        """
        whole, group = (
            self.checkpoint.tensor(f"{name}.weight", rows, width),
            self.rank_info.tp_group,
        )
        use = Use.TIED if tied else Use.OTHER
        encoding = self._precision.encoding([whole], use)
        if encoding == whole.encoding or isinstance(encoding, Codes):
            own_name = whole.name if group.size == 1 else f"{whole.name}[whole]"
            return self.matrices([replace(whole, name=own_name)], use=use)
        shard = group.shard(width)

        def columns(source: LazyTensor) -> LazyTensor:
            return LazyTensor(
                source.name,
                (source.shape[0], len(shard)),
                read=lambda: source.read()[:, shard.start : shard.stop],
                narrow=lambda part: columns(rows_of(source, part)),
            )

        return self._plain(columns(whole), self._precision.dtype)

    def split_linear(
        self, name: str, outputs: int, inputs: int, use: Use = Use.OTHER, bias: bool = False
    ) -> SplitLinear:
        """Returns a linear layer whose outputs are divided among the replica's ranks."""
        group = self.rank_info.tp_group
        shard = rows_of(self.projection(name, outputs, inputs, bias), group.shard(outputs))
        return SplitLinear(self.matrices([shard], use=use), group, outputs)

    def linear(
        self, name: str, outputs: int, inputs: int, use: Use = Use.OTHER, bias: bool = False
    ) -> Matrices:
        """Returns a linear layer's whole matrix, which every rank holds."""
        return self.matrices([self.projection(name, outputs, inputs, bias)], use=use)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> LazyTensor:
        """Returns a linear layer's weight unread, to be sliced or joined and passed to
        `matrices`. `bias` says that the architecture gives the layer one."""
        # msModelSlim's static W8A8 has the layer's bias inside its quant_bias.
        if not bias or f"{name}.quant_bias" in self.checkpoint:
            return self._scheme(self.checkpoint, name, outputs, inputs)
        vector = self.checkpoint.tensor(f"{name}.bias", outputs)
        weight = self._scheme(self.checkpoint.without(f"{name}.bias"), name, outputs, inputs)
        column = LazyTensor(vector.name, (outputs, 1), lambda: vector.read()[:, None])
        return replace(weight, bias=column)

    def joined(
        self,
        stacks: Sequence[Sequence[LazyTensor]],
        gated: bool = False,
        use: Use = Use.OTHER,
        kept: Sequence[int] | None = None,
        activation: Activation = SILU,
    ) -> JoinedLinear:
        """Returns several projections of one input, each of which is a stack as for `matrices`."""
        together = list(zip(*stacks, strict=True))
        if all(map(joinable, together)):
            whole = self.matrices([concatenated(each) for each in together], gated, use, kept)
            return JoinedLinear([replace(whole, activation=activation)], gated)
        return JoinedLinear(
            [self.matrices(each, False, use, kept) for each in stacks], gated, activation
        )

    def matrices(
        self,
        sources: Sequence[LazyTensor],
        gated: bool = False,
        use: Use = Use.OTHER,
        kept: Sequence[int] | None = None,
    ) -> Matrices:
        """Returns a stack of packed matrices. A rank may hold only the `kept` matrices of the
        stack, but the format is chosen from all of them."""
        name, (rows, inputs) = sources[0].name, sources[0].shape
        if inputs % ALIGNMENT:
            raise SetupError(f"{name} has width {inputs}, no multiple of {ALIGNMENT}.")
        self.encodings.add(encoding := self._precision.encoding(sources, use))
        form = MatrixFormat(rows // 2 if gated else rows, inputs, encoding, gated)
        own = sources if kept is None else [sources[number] for number in kept]
        keys = [f"{name}:{part}" for part in encoding.tensors]
        encoded, bias, order = self._stack(keys, own, form), None, None
        if any(source.bias for source in sources):
            (bias,) = self._stack([f"{name}:bias"], list(map(bias_of, own)), form.of_bias)
        if any(source.order and source.encoding == encoding for source in sources):
            order = self._orders(f"{name}:order", own, form)
        return Matrices(form, encoded, bias, order)

    def _stack(
        self, keys: Sequence[str], sources: Sequence[LazyTensor], form: MatrixFormat
    ) -> list[Tensor]:
        backend = self._backend  # Through `self`, a cycle would keep the file mapped and held.

        def pack(source: LazyTensor) -> list[Tensor]:
            if source.read_encoded and source.encoding == form.encoding:
                return backend.pack(source.read_encoded(), form)
            return backend.pack(backend.encode(source.read(), form.encoding), form)

        recipe, size = f"{form.encoding.key}, gated={form.gated}", len(sources) * form.size
        parts = 2 if form.gated and backend.interleaves_halves else 1
        self.pack_tasks[keys[0]] = PackTask(keys, sources, pack, recipe, size, True, parts)
        return [self._get(key) for key in keys]

    def _orders(self, key: str, sources: Sequence[LazyTensor], form: MatrixFormat) -> Tensor:
        unchanged = LazyTensor(key, (form.inputs,), lambda: torch.arange(form.inputs))
        orders = [(each.encoding == form.encoding and each.order) or unchanged for each in sources]
        size = 4 * len(orders) * form.inputs
        self.pack_tasks[key] = PackTask(
            [key], orders, lambda order: [order.read().int()], "order", size, stacked=True
        )
        return self._get(key)

    def _plain(self, source: LazyTensor, dtype: torch.dtype) -> Tensor:
        size = math.prod(source.shape) * dtype.itemsize
        self.pack_tasks[source.name] = PackTask(
            [source.name], [source], lambda piece: [piece.read().to(dtype)], str(dtype), size
        )
        return self._get(source.name)

    def _get(self, key: str) -> Tensor:
        if self._packed is None:
            return torch.empty(0)
        return self._packed[key]
