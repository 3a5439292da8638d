"""From MODEL to a decoder with mapped weights."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from filelock import FileLock

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder
from baton.shared.machine import usable_cores
from baton.shared.models import deepseek, granitemoe, llama, mixtral, qwen3_moe
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.hub import locate
from baton.shared.models.packed_file import PackedFile, open_packed, write_packed
from baton.shared.models.quantized import scheme_of
from baton.shared.models.weights import Precision, Recipe, Weights
from baton.shared.ops.interface import Backend
from baton.shared.ops.selection import select_backend
from baton.shared.options import ModelOptions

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
    decoder: Decoder
    backend: Backend
    precision: Precision
    digest: str


class ModelPlan:
    """A checkpoint that has passed every check. Nothing slow happens before `load`."""

    def __init__(self, options: ModelOptions) -> None:
        self.backend = select_backend(options.device, options.kernels)
        self.backend.set_threads(options.threads or usable_cores())
        description = locate(options.model, weights=False)
        self.config = ModelConfig.read(description)
        self._family = _family(self.config, options.mtp)
        self._scheme = scheme_of(self.config, description)
        self.precision = _precision(options, self.config)
        self.checkpoint = Checkpoint(locate(options.model))
        weights = Weights(self.checkpoint, self._scheme, self.precision, self.backend)
        self.outline = self._family(self.config, weights)
        self._recipes = weights.recipes

    @property
    def weight_bytes(self) -> int:
        return sum(recipe.size for recipe in self._recipes.values())

    def load(self) -> Model:
        path = self._packed_path()
        stamp = self.checkpoint.stamp()
        try:
            packed = open_packed(path, stamp) or self._pack(path, stamp)
        except OSError as error:
            raise SetupError(
                f"Cannot keep {self.weight_bytes / 1e9:.1f} GB of packed weights in {path.parent}: "
                f"{error.strerror}. Set BATON_CACHE_DIR to another folder."
            ) from None
        log.info(
            "Mapped %.2f GB of %s weights for the %s kernels from %s",
            *(packed.size / 1e9, self.precision, self.backend.name, path),
        )
        weights = Weights(
            self.checkpoint, self._scheme, self.precision, self.backend, packed.tensors
        )
        decoder = self._family(self.config, weights)
        return Model(decoder, self.backend, self.precision, packed.digest)

    def _packed_path(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("BATON_CACHE_DIR") or home / "baton")
        contents = repr((str(self.checkpoint.folder), list(self._recipes)))
        origin = xxhash.xxh3_64_hexdigest(contents.encode())
        return folder / f"{origin}-{self.precision}-{self.backend.layout}.packed"

    def _pack(self, path: Path, stamp: str) -> PackedFile:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if packed := open_packed(path, stamp):  # Another worker was quicker.
                return packed
            log.info("Packing %.2f GB of weights, once", self.weight_bytes / 1e9)
            with write_packed(path, stamp, self.checkpoint.digest()) as writer:
                progress = _Progress(self.weight_bytes)
                for recipe in self._recipes.values():
                    recipe.write(writer)
                    progress.add(recipe)
            packed = open_packed(path, stamp)
            assert packed is not None
            return packed


class _Progress:
    """Log lines and no bar, because several processes share the terminal."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown = total, 0, time.monotonic()

    def add(self, recipe: Recipe) -> None:
        self._done += recipe.size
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


def _with_mtp(config: ModelConfig, weights: Weights) -> Decoder:
    return replace(deepseek.build(config, weights), mtp=deepseek.build_mtp(config, weights))


def _precision(options: ModelOptions, config: ModelConfig) -> Precision:
    name = options.dtype
    if name == "auto":
        name = config.text("dtype", "torch_dtype", default="bfloat16")
    return Precision(
        torch.float32 if name == "float32" else torch.bfloat16, bool(options.quantization)
    )
