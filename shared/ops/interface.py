"""The interface that a back end implements.

Activations are fp32, and their first dimension is the batch's rows.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from baton.shared.ops.batch import Batch
from baton.shared.ops.collectives import Collectives
from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetWeights
from baton.shared.parallel.communicators import SINGLE_RANK, Communicators

PAGE_SLOTS = 16  # A back end may keep this many consecutive slots of a cache together.
SCALE_BYTES = 4  # Two scales in bf16 follow each row of an int8 cache.
PACK_ROWS = 64  # A matrix may be packed in runs of any multiple of these rows.


@dataclass(frozen=True)
class MatrixFormat:
    """A matrix's shape and encoding. A gated matrix has `outputs` gate rows, then as many up
    rows."""

    outputs: int
    inputs: int
    encoding: Encoding
    gated: bool = False

    @property
    def rows(self) -> int:
        return self.outputs * (1 + self.gated)

    @property
    def size(self) -> int:
        """The matrix's size in bytes, without a layout's padding."""
        return self.rows * self.encoding.row_bytes(self.inputs)

    @property
    def of_bias(self) -> "MatrixFormat":
        """The format that such a matrix's bias is packed in."""
        return MatrixFormat(self.outputs, 1, Floats(torch.float32), self.gated)


class Activation(NamedTuple):
    """The function of a gated product: g * sigmoid(slope * g + cubic * g^3) * (u + offset). The
    gate g is first held below `limit`, and u within it on both sides."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation()
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # in its tanh form


@dataclass(frozen=True)
class Matrices:
    """A stack of matrices in a back end's own layout: one for a layer, or one for each expert. The
    first dimension of every tensor counts the matrices."""

    format: MatrixFormat
    encoded: Sequence[Tensor]  # one for each of the encoding's `tensors`
    bias: Tensor | None = None  # is added to the products, before any gate
    order: Tensor | None = None  # [matrices, inputs] int32: the input that each column multiplies
    activation: Activation = SILU  # if they are gated

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.encoded, self.bias, self.order) if each is not None]


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """The shape of one layer's KV cache. A token takes [heads, width]: for each head a key and then
    a value or, if `shared_by_heads`, one row that all heads read.

    Specs are compared by identity, so each one also names its layer's cache.
    """

    heads: int
    width: int
    shared_by_heads: bool = False
    window: int = 0  # If it is set, a token reads only so many positions, its own included.
    # A compressed cache has one key for each `rate` positions. That key is spread over their
    # slots, each of which holds `width` of its values.
    rate: int = 1
    tail: int = 0  # of a shared row: its last values, which have an int8 scale of their own
    holds_keys: bool = True  # If not, its rows stay in bf16 even when the cache's type is int8.

    @property
    def parts(self) -> list[int]:
        """The widths of the parts of a head's whole row, each of which has a scale in int8."""
        whole = self.width * self.rate
        last = self.tail if self.shared_by_heads else whole // 2
        return [whole - last, last] if last else [whole]

    def stored_width(self, dtype: torch.dtype) -> int:
        """Returns how many values of a cache's type one head of one slot takes."""
        if dtype != torch.int8:
            return self.width
        return self.width + (math.ceil(SCALE_BYTES / self.rate) if self.holds_keys else self.width)


@dataclass(frozen=True)
class StateSpec:
    """Where one recurrent layer's states are. The `layers` of a model share one cache in fp32, in
    which a state is a run of rows, one for each layer."""

    cache: CacheSpec
    layer: int
    layers: int

    def of(self, caches: "Mapping[CacheSpec, Cache]") -> Tensor:
        """Returns this layer's part of every state, as [slots, heads, width]."""
        return caches[self.cache].storage[self.layer :: self.layers]


class Scoring(IntEnum):
    """The function from a router's logits to its scores."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class RoutingRule(NamedTuple):
    """How a router turns its logits into a token's experts and their weights.

    Experts are ranked by score plus bias, within the best `kept_groups` of `groups`. Their
    weights are their scores alone.
    """

    chosen: int  # experts for each token
    normalized: bool = True  # so that the chosen weights add up to 1
    scoring: Scoring = Scoring.SOFTMAX
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_ranked_by: int = 1  # A group's rank is the sum over this many of its best experts.


class Routing(NamedTuple):
    """Each token's chosen experts, best first, and their weights."""

    choices: Tensor  # [rows, chosen] int32
    weights: Tensor  # [rows, chosen]


class StreamRule(NamedTuple):
    """The settings of hyper-connections."""

    streams: int
    rounds: int  # of Sinkhorn's normalisation
    epsilon: float


class Draw(NamedTuple):
    """The settings for sampling one token. `uniform`, in [0, 1), is the only source of
    randomness."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Cache(ABC):
    """The storage for one `CacheSpec`, in a back end's own layout.

    `read` and `write` take rows as [len(slots), heads, stored width], on the CPU and in the cache's
    type. int8_rows.py describes a row in int8.
    """

    storage: Tensor

    def split(self, count: int) -> list[Self]:
        """Returns views of `count` equal runs of its slots, each of which must be whole pages."""
        parts = [copy.copy(self) for _ in range(count)]
        for part, storage in zip(parts, self.storage.chunk(count), strict=True):
            part.storage = storage
        return parts

    @abstractmethod
    def read(self, slots: Tensor, rows: Tensor) -> None:
        """Copies the contents of `slots` into `rows`."""

    @abstractmethod
    def write(self, slots: Tensor, rows: Tensor) -> None:
        """Copies `rows` into `slots`."""


class Ops(ABC):
    """The operations that a forward pass may apply to one batch.

    The native back end calls a forward pass once, records it and replays the record. So a forward
    pass may take views of tensors, but all arithmetic, and anything that depends on the number of
    rows, must go through these methods.
    """

    comm: Collectives
    choices: list[Tensor] | None = None  # If it is set, each MoE layer adds its rows' experts.

    @abstractmethod
    def embed(self, table: Tensor | Matrices, scale: float) -> Tensor:
        """Looks up the batch's tokens in `table`, and multiplies by `scale`. The table may be a
        matrix of floats or of codes, so that a tied head needs no second copy."""

    @abstractmethod
    def hidden(self, width: int) -> Tensor:
        """Returns the batch's `hidden` states, for a program that starts from them."""

    @abstractmethod
    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool
    ) -> Tensor:
        """Normalises the last dimension: RMSNorm, or LayerNorm if `centered`."""

    @abstractmethod
    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        """Joins two tensors along their last dimension."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
        """Returns (x + y) * factor. The factor has one value."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces x by cap * tanh(x / cap)."""

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        """Returns the activation, with the bits that a gated matrix would give."""

    @abstractmethod
    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        """Returns sigmoid(gate) * x. The gate has the width of x, or a width of 1."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        """Returns residual + scale * weight @ x, or a gated weight's activation.
        With x as [rows, heads, inputs], each head has its own matrix."""

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, weights: Matrices, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        """Multiplies each row by its chosen matrices, and returns [rows, chosen, outputs].

        x is [rows, inputs] or [rows, chosen, inputs]. With `sources`, which is [rows, 1] and
        ascending, row i takes x[sources[i]] as its input.
        """

    @abstractmethod
    def rotary_angles(self, frequencies: Tensor, scale: float, offset: int = 0) -> Tensor:
        """Returns scaled cosines, then sines, at the batch's positions plus `offset`, as
        [rows, 2 * frequencies]."""

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        """Applies RoPE in place to [rows, heads, width]. Dimension i pairs with i + width / 2 or,
        if `interleaved`, 2i with 2i + 1."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: CacheSpec,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Stores k and v, unless an earlier layer has filled the cache, and then attends causally.
        All are [rows, heads, head_dim]. A head's sink is one more logit, which has no value."""

    @abstractmethod
    def store(self, x: Tensor, cache: CacheSpec) -> None:
        """Writes x, [rows, width], to the batch's slots of a cache that the heads share. Under a
        `rate`, a group's key is that of its last row."""

    @abstractmethod
    def pool_groups(self, cache: CacheSpec, biases: Tensor, width: int) -> Tensor:
        """For each row that ends a group, returns a weighted mean of the group's values in a
        windowed cache. `pool_groups` in csrc/compress.cpp defines it."""

    @abstractmethod
    def select_keys(self, q: Tensor, weights: Tensor, cache: CacheSpec, picks: int) -> Tensor:
        """Returns each row's best keys for sparse attention, as [rows, picks], ascending and
        padded with -1. A key's score is the sum over heads of weight * relu(q . key)."""

    @abstractmethod
    def latent_attention(
        self,
        q: Tensor,
        cache: CacheSpec | None,
        width: int,
        scale: float,
        selection: Tensor | None,
        recent: CacheSpec | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attends causally to `cache`, or only to its keys in `selection`, and to the window of
        `recent`. The first `width` dimensions of a key also serve as its value."""

    @abstractmethod
    def stream_weights(
        self, logits: Tensor, scales: Tensor, biases: Tensor, rule: StreamRule
    ) -> Tensor:
        """Returns the weights of a hyper-connection of n streams, from as many logits. The first n
        say how much a block reads from each stream. Any others are n for how much it writes to
        each, and [from, to] for the streams themselves. Each of those parts has a scale."""

    @abstractmethod
    def mix_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Returns the streams, [rows, n, width], after a block whose output is y."""

    @abstractmethod
    def delta_net(self, x: DeltaNetInputs, weights: DeltaNetWeights, state: StateSpec) -> Tensor:
        """Runs the convolution and the gated delta rule over the batch's `state_segments`. The
        result has the shape of the values."""

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        rule: RoutingRule,
        bias: Tensor | None = None,
        gains: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> Routing:
        """Chooses each row's experts from the router's logits, unless `fixed` has their numbers.
        `gains` has a last factor for each expert's weight."""

    @abstractmethod
    def count(self, choices: Tensor, loads: Tensor) -> None:
        """Adds 1 to `loads`, [experts] in int32, for each choice."""

    @abstractmethod
    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor | None) -> Tensor:
        """Returns residual + scale * the weighted sum of the experts' outputs x, which is [rows,
        chosen, width]. A row's experts are added best first."""

    @abstractmethod
    def keep_outputs(self, x: Tensor) -> Tensor:
        """Returns the rows of x that need logits. Later operations see only those rows."""


# A forward pass is written over `Ops`. A back end prepares it into a program that runs on batches.
Forward = Callable[[Ops], Tensor]
Program = Callable[[Batch], Tensor]


class Backend(ABC):
    """Packs weights, allocates caches, runs forward passes and samples, on one kind of hardware."""

    name: str
    exact: bool  # whether it follows docs/arithmetic.md
    layout: str  # Back ends with the same layout share packed weights.
    interleaves_halves: bool  # If so, a run of a gated matrix has the same rows of both halves.
    shares_memory: bool  # whether ranks on one host can do without torch.distributed
    device: torch.device
    # How many threads torch's own operations should use. Whoever runs the back end applies it.
    torch_threads: int

    @abstractmethod
    def set_threads(self, threads: int) -> None:
        """Sets how many threads this back end computes on. No other back end is affected."""

    @abstractmethod
    def tune(self, folder: Path) -> None:
        """Makes the choices that depend on the machine and change no result. What it measures is
        kept in `folder`."""

    @abstractmethod
    def abort_collectives(self, communicators: Communicators) -> None:
        """Makes every present and future wait for another rank raise. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Stops the back end's threads."""

    @abstractmethod
    def encode(self, matrix: Tensor, encoding: Encoding) -> Parts:
        """Rounds a matrix of floats as `encoding.encode` does, on the CPU."""

    @abstractmethod
    def pack(self, parts: Parts, form: MatrixFormat) -> list[Tensor]:
        """Converts one encoded matrix to this back end's layout, on the CPU. Returns its share of
        each tensor of `Matrices.encoded`."""

    @abstractmethod
    def new_cache(self, spec: CacheSpec, slots: int, dtype: torch.dtype) -> Cache:
        """Allocates a cache with room for `slots` tokens."""

    @abstractmethod
    def prepare(
        self,
        forward: Forward,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        communicators: Communicators = SINGLE_RANK,
    ) -> Program:
        """Makes `forward` callable on batches of up to `max_rows` rows. A program's result is valid
        until its next call."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Samples one token for each row. csrc/sampling.cpp defines how."""

    @abstractmethod
    def logprobs(self, logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
        """Returns `token` and then the `top` likeliest tokens of one row, each with its logprob."""
