"""A second checkpoint, which holds a model's MTP layer or its assistant."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from baton.shared.errors import SetupError
from baton.shared.models.builder import mtp_layers
from baton.shared.models.config import ASSISTED_WIDTH, ModelConfig
from baton.shared.models.quantized import Quantization, scheme_of
from baton.shared.models.snapshot import Snapshot
from baton.shared.options import ModelOptions


@dataclass(frozen=True)
class DraftModel:
    snapshot: Snapshot
    config: ModelConfig  # the settings from which its layers are built
    scheme: Quantization

    @classmethod
    def open(cls, options: ModelOptions, main: ModelConfig) -> "DraftModel":
        """Refuses a checkpoint that cannot draft for `main`, before its weights are downloaded."""
        assert options.draft_model
        own = replace(options, model=options.draft_model, revision=options.draft_revision)
        own = replace(own, tokenizer=None, tokenizer_revision=None, overrides={})
        with naming_the_flag():
            snapshot = Snapshot.of(own, lambda folder: _describe(folder, main))
            with snapshot.naming_origin():
                return cls(snapshot, *_describe(snapshot.folder, main))


@contextlib.contextmanager
def naming_the_flag() -> Iterator[None]:
    """Prefixes errors with the flag that named this checkpoint, to tell it from the main one."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"--speculative-config.model: {error}") from None


def _describe(folder: Path, main: ModelConfig) -> tuple[ModelConfig, Quantization]:
    config = ModelConfig.read(folder)
    if ASSISTED_WIDTH in config:
        return config, scheme_of(config, folder)
    if config.text("model_type") != main.text("model_type"):
        raise SetupError(
            f"A {config.text('model_type')} model cannot draft for a {main.text('model_type')} "
            "model. Name one with that model's MTP layer, or Gemma 4's assistant."
        )
    # An MTP layer is one more of the main model's layers, so its tensors must have their shapes.
    layers = {"num_nextn_predict_layers": mtp_layers(config)}
    return main.replacing(layers), scheme_of(config, folder)
