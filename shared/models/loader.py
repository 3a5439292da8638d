"""Loads a model: checks the checkpoint, packs its weights once, and maps the packed file."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.compressed import CompressedAttention
from baton.shared.layers.decoder import Decoder
from baton.shared.layers.delta_net import GatedDeltaNet
from baton.shared.layers.mlp import MLP
from baton.shared.machine import total_memory, usable_cores
from baton.shared.models.builder import LayerBuilder, mtp_layers
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ASSISTED_WIDTH, WRAPPERS, ModelConfig
from baton.shared.models.draft_model import DraftModel, naming_the_flag
from baton.shared.models.families import FAMILIES, Family
from baton.shared.models.packed_cache import cache_folder
from baton.shared.models.packed_weights import PackedWeights
from baton.shared.models.packing import PackTask
from baton.shared.models.precision import Precision
from baton.shared.models.quantized import Quantization, check_format, scheme_of
from baton.shared.models.snapshot import Snapshot
from baton.shared.models.weights import Weights
from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.interface import Backend
from baton.shared.ops.selection import select_backend
from baton.shared.options import CHECKPOINT_FORMATS, ModelOptions
from baton.shared.parallel.layout import Dimensions, RankInfo, check_layout
from baton.shared.torch_threads import limited_torch_threads

log = logging.getLogger(__name__)

_MTP = "-mtp"  # the part of the weights that only drafts
_CACHED_BYTES = 1 << 26  # Smaller weights stay in the processor's caches, so tuning gains nothing.
_PACKING_SHARE = 1 / 8  # of the machine's memory, for the pieces that all ranks have under way


@dataclass(frozen=True)
class Model:
    """One rank's loaded model. `digest` identifies the checkpoint's contents and overrides."""

    decoder: Decoder
    backend: Backend
    precision: Precision
    digest: str
    rank_info: RankInfo
    encodings: frozenset[Encoding]  # of its matrices


class ModelPlan:
    """One rank's part of a checkpoint, checked but not loaded. No weights are read and no thread is
    started before `load`.

    `full_decoder` has the shapes of the whole model and `local_decoder` those of this rank. Both
    hold placeholders for their weights. Everything is read from `snapshot`, which is the launch's
    own unless one is given.
    """

    def __init__(
        self,
        options: ModelOptions,
        rank_info: RankInfo | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self.rank_info = rank_info or RankInfo()
        self._mtp, self._threads = options.mtp, options.threads or usable_cores()
        self.backend = select_backend(options.device, options.kernels)
        self.backend.set_threads(self._threads)
        self.snapshot = snapshot or Snapshot.of(options, lambda at: _describe(at, options))
        self.checkpoint = self.snapshot.checkpoint
        with self.snapshot.naming_origin():
            self.config, self._family, self.scheme = _describe(
                self.snapshot.folder, options, self.checkpoint.index.is_gguf
            )
        self.precision = _precision(options, self.config, self.checkpoint)
        self._encodings: set[Encoding] = set()
        self._draft = DraftModel.open(options, self.config) if options.draft_model else None
        self.full_decoder, self._parts = self._build(RankInfo())
        if self.checkpoint.index.is_gguf:  # transformers passes over tensors that it does not know.
            layers = len(self.full_decoder.layers)
            self.checkpoint.check_all_used(range(layers, layers + mtp_layers(self.config)))
        self.local_decoder = self.full_decoder
        if self.rank_info != RankInfo():
            check_layout(self.rank_info.layout, _dimensions(self.full_decoder))
            self.local_decoder, self._parts = self._build(self.rank_info)

    def _build(
        self, rank_info: RankInfo, packed: Mapping[str, Mapping[str, Tensor]] | None = None
    ) -> tuple[Decoder, dict[str, list[PackTask]]]:
        """Returns the model, and the tasks of each packed file by the ending of its name. The MTP
        layer has a file of its own, so that the rest is packed once with or without it."""

        def weights(part: str, source: "ModelPlan | DraftModel") -> Weights:
            checkpoint, tensors = source.snapshot.checkpoint, packed[part] if packed else None
            return Weights(
                checkpoint, source.scheme, self.precision, self.backend, rank_info, tensors
            )

        with self.snapshot.naming_origin():
            decoder = self._family.build(LayerBuilder(self.config, main := weights("", self)))
        self._encodings |= main.encodings  # The MTP layer only drafts, and so decides no answer.
        parts = {"": list(main.pack_tasks.values())}
        if self._mtp:
            source = self._draft or self
            naming = naming_the_flag() if self._draft else contextlib.nullcontext()
            with naming, source.snapshot.naming_origin():
                builder = LayerBuilder(source.config, weights(_MTP, source))
                decoder = self._with_mtp(decoder, builder)
            parts[_MTP] = list(builder.weights.pack_tasks.values())
        return decoder, parts

    def _with_mtp(self, decoder: Decoder, builder: LayerBuilder) -> Decoder:
        build = self._family.assistant
        if ASSISTED_WIDTH in builder.config:
            if not build:
                raise SetupError("An assistant drafts only for Gemma 4.")
            kinds = self.config.texts("layer_types")
            return replace(decoder, assistant=build(builder, decoder, kinds))
        if not (layer := self._family.mtp(builder)):
            other = "Gemma 4's assistant" if build else "a checkpoint that has it"
            raise SetupError(
                f"This checkpoint has no MTP layer. Name {other} with --speculative-config.model, "
                "or try --speculative-config.method=ngram."
            )
        return replace(decoder, mtp=layer)

    @property
    def weight_bytes(self) -> int:
        return sum(task.size for tasks in self._parts.values() for task in tasks)

    def load(
        self, movable_experts: bool = False, check: Callable[[], None] = lambda: None
    ) -> Model:
        """Maps the packed weights, and packs them first if no valid file exists.

        With `movable_experts`, this process may overwrite its view of them. `check` is called
        often while packing, and may raise to give up.
        """
        if self.rank_info.rank == 0:
            self.scheme.log_unused_settings()
        memory = int(total_memory() * _PACKING_SHARE) // self.rank_info.layout.ranks
        snapshots = {"": self.snapshot, _MTP: (self._draft or self).snapshot}
        tensors: dict[str, Mapping[str, Tensor]] = {}
        self.backend.set_threads(1)  # Packing runs a piece on each of its own threads.
        try:
            for part, tasks in self._parts.items():
                variant = self._variant() + part
                weights = PackedWeights(
                    snapshots[part], tasks, variant, self._threads, memory, movable_experts, check
                )
                with limited_torch_threads(1):
                    path, packed = weights.map()
                device = self.backend.device
                tensors[part] = {key: each.to(device) for key, each in packed.tensors.items()}
                log.info(
                    "Mapped %.2f GB of %s weights for the %s kernels from %s",
                    *(packed.size / 1e9, self.precision, self.backend.name, path),
                )
        finally:
            for snapshot in snapshots.values():
                snapshot.checkpoint.release()
            self.backend.set_threads(self._threads)
        if self.weight_bytes > _CACHED_BYTES:
            with limited_torch_threads(1):
                self.backend.tune(cache_folder())
        decoder, _ = self._build(self.rank_info, tensors)
        digest, encodings = self.snapshot.model_digest(), frozenset(self._encodings)
        return Model(decoder, self.backend, self.precision, digest, self.rank_info, encodings)

    def _variant(self) -> str:
        name = f"{self.precision}-{self.backend.layout}"
        if (layout := self.rank_info.layout).ranks > 1:
            name += (
                f"-{layout.tp}x{layout.dp}x{layout.etp}+{layout.redundant}-{self.rank_info.rank}"
            )
        return name


def _describe(
    folder: Path, options: ModelOptions, is_gguf: bool = False
) -> tuple[ModelConfig, Family, Quantization]:
    """Reads what a model's small files say, and refuses a model that is not supported."""
    config = ModelConfig.read(folder)
    if ASSISTED_WIDTH in config:
        raise SetupError(
            "This is Gemma 4's assistant, which only drafts. Name it with "
            "--speculative-config.model, beside the model that it belongs to."
        )
    family, scheme = _family(config), scheme_of(config, folder)
    check_format(options.quantization, ("gguf",) if is_gguf else scheme.names)
    return config, family, scheme


def _family(config: ModelConfig) -> Family:
    kind = config.text("model_type")
    if kind not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *WRAPPERS]))
        raise SetupError(f"The architecture {kind} is not supported. These are: {known}.")
    return FAMILIES[kind]


def _dimensions(full_decoder: Decoder) -> Dimensions:
    assistant = full_decoder.assistant
    layers = [
        layer.attention
        for layer in (*full_decoder.layers, *(assistant.layers if assistant else ()))
    ]
    attending = [each for each in layers if not isinstance(each, GatedDeltaNet)]
    hidden, experts, state = full_decoder.head.inputs, full_decoder.experts, full_decoder.state
    blocks = full_decoder.feed_forwards
    dense = (block if isinstance(block, MLP) else block.shared for block in blocks)
    groups = (each.groups for each in layers if isinstance(each, CompressedAttention))
    if assistant:
        hidden = min(hidden, assistant.head.inputs)
    return Dimensions(
        heads=math.gcd(
            *(each.heads for each in attending), state.cache.heads if state else 0, *groups
        ),
        kv_heads=tuple({each.cache.heads for each in attending}),
        experts=len(experts[0].expert_map.loads) if experts else 0,
        dense_width=min(
            hidden, full_decoder.vocabulary, *(mlp.down.inputs for mlp in dense if mlp)
        ),
        expert_width=min([hidden, *(each.down.format.inputs for each in experts)]),
    )


def _precision(options: ModelOptions, config: ModelConfig, checkpoint: Checkpoint) -> Precision:
    name = options.dtype
    if name == "auto":
        name = config.text("dtype", "torch_dtype", default=checkpoint.float_type)
    at_load = None if options.quantization in CHECKPOINT_FORMATS else options.quantization
    dtype = torch.float32 if name == "float32" else torch.bfloat16
    cache = dtype if options.cache_dtype == "auto" else getattr(torch, options.cache_dtype)
    return Precision(dtype, at_load, cache)
