"""Loads a model: checks the checkpoint, packs its weights once, and maps the packed file."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder
from baton.shared.layers.mlp import MLP
from baton.shared.machine import usable_cores
from baton.shared.models import deepseek, granitemoe, llama, mixtral, qwen3_moe
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.hub import locate
from baton.shared.models.packed_file import PackedFile, open_packed, write_packed
from baton.shared.models.quantized import scheme_of
from baton.shared.models.weights import PackTask, Precision, Weights
from baton.shared.ops.interface import Backend
from baton.shared.ops.selection import select_backend
from baton.shared.options import ModelOptions
from baton.shared.parallel.layout import Dimensions, RankInfo, check_layout
from baton.shared.torch_threads import limited_torch_threads

log = logging.getLogger(__name__)

Family = Callable[[ModelConfig, Weights], Decoder]
FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek.build,
    "deepseek_v3": deepseek.build,
    "deepseek_v32": deepseek.build,
    "deepseekv2": deepseek.build,  # in msModelSlim's older exports, of R1 too
    "granitemoe": granitemoe.build,
    "llama": llama.build,
    "mixtral": mixtral.build,
    "qwen3_moe": qwen3_moe.build,
}


@dataclass(frozen=True)
class Model:
    """One rank's loaded model. `digest` identifies the checkpoint's contents."""

    decoder: Decoder
    backend: Backend
    precision: Precision
    digest: str
    rank_info: RankInfo


class ModelPlan:
    """One rank's part of a checkpoint, checked but not loaded. No weights are read and no thread is
    started before `load`.

    `full_decoder` has the shapes of the whole model and `local_decoder` those of this rank. Both
    hold placeholders for their weights.
    """

    def __init__(self, options: ModelOptions, rank_info: RankInfo | None = None) -> None:
        self.rank_info = rank_info or RankInfo()
        self.backend = select_backend(options.device, options.kernels)
        self.backend.set_threads(options.threads or usable_cores())
        description = locate(options.model, weights=False)
        self.config = ModelConfig.read(description)
        self._family = _family(self.config, options.mtp)
        self._scheme = scheme_of(self.config, description)
        self.checkpoint = Checkpoint(locate(options.model))
        self.precision = _precision(options, self.config, self.checkpoint)
        self.full_decoder, self._pack_tasks = self._build(RankInfo())
        self.local_decoder = self.full_decoder
        if self.rank_info != RankInfo():
            check_layout(self.rank_info.layout, _dimensions(self.full_decoder))
            self.local_decoder, self._pack_tasks = self._build(self.rank_info)

    def _build(
        self, rank_info: RankInfo, packed: Mapping[str, Tensor] | None = None
    ) -> tuple[Decoder, dict[str, PackTask]]:
        weights = Weights(
            self.checkpoint, self._scheme, self.precision, self.backend, rank_info, packed
        )
        return self._family(self.config, weights), weights.pack_tasks

    @property
    def weight_bytes(self) -> int:
        return sum(task.size for task in self._pack_tasks.values())

    def load(
        self, movable_experts: bool = False, check: Callable[[], None] = lambda: None
    ) -> Model:
        """Maps the packed weights, and packs them first if no valid file exists.

        With `movable_experts`, this process may overwrite its view of them. `check` is called
        between tensors while packing, and may raise to give up.
        """
        path = self._packed_path()
        stamp = self.checkpoint.stamp()
        try:
            with limited_torch_threads(self.backend.torch_threads):
                packed = self._packed(path, stamp, movable_experts, check)
        except OSError as error:
            raise SetupError(
                f"Cannot keep {self.weight_bytes / 1e9:.1f} GB of packed weights in {path.parent}: "
                f"{error.strerror}. Set BATON_CACHE_DIR to another folder."
            ) from None
        log.info(
            "Mapped %.2f GB of %s weights for the %s kernels from %s",
            *(packed.size / 1e9, self.precision, self.backend.name, path),
        )
        decoder, _ = self._build(self.rank_info, packed.tensors)
        return Model(decoder, self.backend, self.precision, packed.digest, self.rank_info)

    def _packed_path(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("BATON_CACHE_DIR") or home / "baton")
        contents = repr((str(self.checkpoint.folder), list(self._pack_tasks)))
        origin = xxhash.xxh3_64_hexdigest(contents.encode())
        name = f"{origin}-{self.precision}-{self.backend.layout}"
        if (layout := self.rank_info.layout).ranks > 1:
            name += (
                f"-{layout.tp}x{layout.dp}x{layout.etp}+{layout.redundant}-{self.rank_info.rank}"
            )
        return folder / f"{name}.packed"

    def _packed(
        self, path: Path, stamp: str, writable: bool, check: Callable[[], None]
    ) -> PackedFile:
        def pack() -> None:
            log.info("Packing %.2f GB of weights, once", self.weight_bytes / 1e9)
            with write_packed(path, stamp, self._digest(path.parent, stamp)) as writer:
                progress = _Progress(self.weight_bytes)
                for task in self._pack_tasks.values():
                    check()
                    task.write(writer)
                    progress.add(task)

        return _open_or_write(path, stamp, pack, writable)

    def _digest(self, folder: Path, stamp: str) -> str:
        """Returns the checkpoint's digest. Computing it reads the whole checkpoint, so a host's
        ranks share it through a file."""
        origin = xxhash.xxh3_64_hexdigest(str(self.checkpoint.folder).encode())
        path = folder / f"{origin}.digest"

        def write() -> None:
            with write_packed(path, stamp, self.checkpoint.digest()):
                pass

        return _open_or_write(path, stamp, write).digest


def _open_or_write(
    path: Path, stamp: str, write: Callable[[], None], writable: bool = False
) -> PackedFile:
    """Opens a packed file. If it is missing or stale, one process writes it while others wait."""
    if packed := open_packed(path, stamp, writable):
        return packed
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        # Another process may have written it meanwhile.
        if not (packed := open_packed(path, stamp, writable)):
            write()
            packed = open_packed(path, stamp, writable)
    assert packed is not None
    return packed


class _Progress:
    """Reports the progress of packing in log lines. A bar would not do, because several processes
    share the terminal."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown = total, 0, time.monotonic()

    def add(self, task: PackTask) -> None:
        self._done += task.size
        if time.monotonic() - self._shown > 2:
            self._shown = time.monotonic()
            log.info("Packing: %d%%", 100 * self._done // self._total)


def _family(config: ModelConfig, mtp: bool) -> Family:
    kind = config.text("model_type")
    if kind not in FAMILIES:
        raise SetupError(
            f"The architecture {kind} is not supported. These are: {', '.join(FAMILIES)}."
        )
    if not mtp:
        return FAMILIES[kind]
    layers = config.integer("num_nextn_predict_layers", "num_mtp_layers", default=0, minimum=0)
    if FAMILIES[kind] is not deepseek.build or not layers:
        raise SetupError("This checkpoint has no MTP layer. Try --speculative-config.method=ngram.")
    return _with_mtp


def _dimensions(full_decoder: Decoder) -> Dimensions:
    attention, hidden, experts = (
        full_decoder.layers[0].attention,
        full_decoder.head.inputs,
        full_decoder.experts,
    )
    blocks = (layer.feed_forward for layer in full_decoder.all_layers)
    dense = (block if isinstance(block, MLP) else block.shared for block in blocks)
    return Dimensions(
        heads=attention.heads,
        kv_heads=attention.cache.heads,
        experts=len(experts[0].expert_map.loads) if experts else 0,
        dense_width=min(
            hidden, full_decoder.vocabulary, *(mlp.down.inputs for mlp in dense if mlp)
        ),
        expert_width=min([hidden, *(each.down.format.inputs for each in experts)]),
    )


def _with_mtp(config: ModelConfig, weights: Weights) -> Decoder:
    return replace(deepseek.build(config, weights), mtp=deepseek.build_mtp(config, weights))


def _precision(options: ModelOptions, config: ModelConfig, checkpoint: Checkpoint) -> Precision:
    name = options.dtype
    if name == "auto":
        name = config.text("dtype", "torch_dtype", default=checkpoint.float_type)
    return Precision(
        torch.float32 if name == "float32" else torch.bfloat16, bool(options.quantization)
    )
