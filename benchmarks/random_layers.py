"""Builds a few layers of a large model in memory, with random weights and without a checkpoint."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from baton.shared.layers.decoder import Decoder
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.checkpoint import Checkpoint, CheckpointIndex
from baton.shared.models.config import ModelConfig
from baton.shared.models.families import FAMILIES
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.precision import Precision
from baton.shared.models.quantized.scheme import unquantized
from baton.shared.models.weights import Weights
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import Backend, MatrixFormat
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.native.packing import TILE
from baton.shared.parallel.layout import RankInfo

EMBEDDED = 256  # Only the tokens below this have an embedding.
_STACK_BYTES = 1 << 30  # The experts of a larger stack overlap in memory.


class _AnyCheckpoint(Checkpoint):
    """It has every tensor that a family needs, full of ones, and none that is optional."""

    def tensor(self, name: str, *shape: int, dtypes: Sequence[str] | None = None) -> LazyTensor:
        return LazyTensor(name, shape, lambda: torch.ones(shape))


class _RandomWeights(Weights):
    def _plain(self, source: LazyTensor, dtype: torch.dtype) -> Tensor:
        if "embed_tokens" in source.name:
            return torch.randn(EMBEDDED, source.shape[1], dtype=dtype)
        return source.read().to(dtype)

    def _stack(
        self, keys: Sequence[str], sources: Sequence[LazyTensor], form: MatrixFormat
    ) -> list[Tensor]:
        if isinstance(form.encoding, Floats):  # routers, and biases, which are zero
            return [part.repeat(len(sources), 1, 1) for part in self._random(form, form.inputs > 1)]
        tile = replace(form, outputs=TILE // (1 + form.gated))
        tiles, others = -(-form.outputs // tile.outputs), len(sources) - 1
        apart = min(tiles, _STACK_BYTES // tile.size // len(sources))
        return [
            lazy_zeros(others * apart + tiles, part.shape[1], dtype=part.dtype)
            .copy_(part)
            .unfold(0, tiles, apart)
            .mT
            for part in self._random(tile, 1)
        ]

    def _random(self, form: MatrixFormat, scale: float) -> list[Tensor]:
        matrix = torch.randn(form.rows, form.inputs) * scale / form.inputs**0.5
        return self._backend.pack(self._backend.encode(matrix, form.encoding), form)


def random_decoder(
    settings: Mapping[str, object], backend: Backend, precision: Precision
) -> Decoder:
    """`settings` are those of config.json. A quantised matrix is one random tile, repeated."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = ModelConfig.read(Path(folder))
    checkpoint = _AnyCheckpoint(Path(), CheckpointIndex((), {}))
    weights = _RandomWeights(checkpoint, unquantized, precision, backend, RankInfo())
    return FAMILIES[config.text("model_type")].build(LayerBuilder(config, weights))
