"""What a back end provides. Activations are fp32, and their first dimension is the batch's rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.collectives import Collectives
from baton.shared.parallel.communicators import SINGLE_RANK, Communicators

PAGE_SLOTS = 16  # A back end may keep this many consecutive slots of a cache together.


@dataclass(frozen=True)
class MatrixFormat:
    """A matrix's shape and type. A gated one has `outputs` gate rows, then as many up rows.

    In int8, weights and activations alike have a scale for every so many inputs, after a Hadamard
    rotation of those inputs. A checkpoint's own int8 is not `rotated`, and has one scale a row.
    """

    outputs: int
    inputs: int
    dtype: torch.dtype
    gated: bool = False
    largest_group: int = 256
    rotated: bool = True

    @property
    def group(self) -> int:
        """How many inputs share a scale."""
        if self.dtype != torch.int8 or not self.rotated:
            return self.inputs
        return min(self.inputs & -self.inputs, self.largest_group)


class Int8Rows(NamedTuple):
    """A matrix that its checkpoint has quantised already."""

    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, 1]
    bias: Tensor  # [outputs, 1]


@dataclass(frozen=True)
class Matrices:
    """A stack of matrices in a back end's own layout: one for a layer, or one for each expert."""

    format: MatrixFormat
    data: Tensor
    scales: Tensor | None = None  # for int8
    bias: Tensor | None = None  # for int8 that is not rotated


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """A layer's claim on the KV cache. A token takes [heads, width]: for each head a key and
    then a value, or else one row that all heads share."""

    heads: int
    width: int
    shared_by_heads: bool = False


class RoutingRule(NamedTuple):
    """Scores are a softmax or a sigmoid of the logits. Experts are ranked by score plus bias,
    within the best groups. Their weights are their scores alone."""

    chosen: int
    normalized: bool = True  # so that the chosen weights add up to 1
    sigmoid: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_ranked_by: int = 1  # A group's rank is the sum over this many of its best experts.


class Routing(NamedTuple):
    choices: Tensor  # [rows, chosen] int32
    weights: Tensor  # [rows, chosen]


class Draw(NamedTuple):
    """How to pick one token. `uniform`, in [0, 1), is all the randomness there is."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Cache(ABC):
    """One `CacheSpec`'s storage. Rows are [len(slots), heads, width] on the CPU, in its type."""

    storage: Tensor

    def split(self, count: int) -> list[Self]:
        """Views of equal runs of its slots, which must be whole pages."""
        parts = [copy.copy(self) for _ in range(count)]
        for part, storage in zip(parts, self.storage.chunk(count), strict=True):
            part.storage = storage
        return parts

    @abstractmethod
    def read(self, slots: Tensor, rows: Tensor) -> None: ...

    @abstractmethod
    def write(self, slots: Tensor, rows: Tensor) -> None: ...


class Ops(ABC):
    """The operations on one batch.

    The native back end calls a forward pass once, records it and replays the record. So a forward
    pass may take views of tensors, but must leave all arithmetic and all row counts to these.
    """

    comm: Collectives

    @abstractmethod
    def embed(self, table: Tensor, scale: float) -> Tensor:
        """The batch's tokens' rows of `table`."""

    @abstractmethod
    def hidden(self, width: int) -> Tensor:
        """The hidden states that the batch brings along."""

    @abstractmethod
    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
    ) -> Tensor:
        """Over the last dimension: RMSNorm, or LayerNorm if `centered`."""

    @abstractmethod
    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        """Along the last dimension."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        """residual + scale * weight @ x, or silu(gate @ x) * (up @ x) for a gated weight. With
        x as [rows, heads, inputs], each head has its own matrix."""

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, weights: Matrices, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        """[rows, chosen, outputs] from x as [rows, inputs] or [rows, chosen, inputs]. With
        `sources`, [rows, 1] and ascending, each row takes that row of x."""

    @abstractmethod
    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        """[rows, 2 * len(frequencies)]: scaled cosines, then sines, at the batch's positions."""

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        """RoPE in place on [rows, heads, width]: i pairs with i + width / 2, or 2i with 2i + 1."""

    @abstractmethod
    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheSpec, scale: float) -> Tensor:
        """Stores k and v, then attends causally. All are [rows, heads, head_dim]."""

    @abstractmethod
    def store(self, x: Tensor, cache: CacheSpec) -> None:
        """Puts [rows, width] into a cache that the heads share."""

    @abstractmethod
    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        """Each row's best positions by the sum over heads of weight * relu(q . key), through the
        batch's indexers. [rows, picks] in ascending order, then -1."""

    @abstractmethod
    def latent_attention(
        self, q: Tensor, cache: CacheSpec, width: int, scale: float, selection: Tensor | None
    ) -> Tensor:
        """Attends causally, or to the selection. A key's first `width` values are its value."""

    @abstractmethod
    def route(self, logits: Tensor, rule: RoutingRule, bias: Tensor | None = None) -> Routing: ...

    @abstractmethod
    def count(self, choices: Tensor, loads: Tensor) -> None:
        """Adds 1 to `loads`, [experts] in int32, for each choice."""

    @abstractmethod
    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor) -> Tensor:
        """residual + scale * the weighted sum of x, [rows, chosen, width], in order of rank."""

    @abstractmethod
    def keep_outputs(self, x: Tensor) -> Tensor:
        """The batch's output rows. From here on those are the only rows."""


Forward = Callable[[Ops], Tensor]
Program = Callable[[Batch], Tensor]


class Backend(ABC):
    name: str
    layout: str  # Back ends with the same layout share packed weights.
    shares_memory: bool  # Whether ranks on one host can do without torch.distributed.
    device: torch.device
    # How many threads torch's own operations should use. Whoever runs the back end applies it.
    torch_threads: int

    @abstractmethod
    def set_threads(self, threads: int) -> None:
        """Sets how many threads this back end computes on. No other back end is affected."""

    @abstractmethod
    def abort_collectives(self, communicators: Communicators) -> None:
        """Makes every present and future wait for another rank raise. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Stops the back end's threads."""

    @abstractmethod
    def pack(self, matrix: Tensor | Int8Rows, form: MatrixFormat) -> list[Tensor]:
        """One matrix's share of each tensor of `Matrices` that its format has, on the CPU."""

    @abstractmethod
    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache: ...

    @abstractmethod
    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators = SINGLE_RANK,
    ) -> Program:
        """Makes `forward` callable on batches. A result is valid until the next call."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """One token for each row. csrc/sampling.cpp defines the draw."""

    @abstractmethod
    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        """For one row: `token` and then the `top` most likely, each with its log-probability."""
