"""A checkpoint's settings, as transformers understands them, with errors that name the key."""

import copy
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.shared.errors import SetupError
from baton.shared.models.model_folder import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

log = logging.getLogger(__name__)

# transformers' class for each model_type. The class is never taken from the checkpoint's own code.
CONFIG_CLASSES = {
    "deepseek_v2": "DeepseekV2Config",
    "deepseek_v3": "DeepseekV3Config",
    "deepseek_v32": "DeepseekV32Config",
    "deepseek_v4": "DeepseekV4Config",
    "deepseekv2": "DeepseekV2Config",  # msModelSlim's older name, which transformers does not know
    "gemma4_text": "Gemma4TextConfig",
    "gemma4_unified_text": "Gemma4UnifiedTextConfig",
    "glm4_moe": "Glm4MoeConfig",
    "glm4_moe_lite": "Glm4MoeLiteConfig",
    "glm_moe_dsa": "GlmMoeDsaConfig",
    "gpt_oss": "GptOssConfig",
    "granite": "GraniteConfig",
    "granitemoe": "GraniteMoeConfig",
    "kimi_k2": "DeepseekV3Config",
    "llama": "LlamaConfig",
    "minimax_m2": "MiniMaxM2Config",
    "mistral": "MistralConfig",
    "mixtral": "MixtralConfig",
    "qwen2": "Qwen2Config",
    "qwen3": "Qwen3Config",
    "qwen3_5_moe_text": "Qwen3_5MoeTextConfig",
    "qwen3_5_text": "Qwen3_5TextConfig",
    "qwen3_moe": "Qwen3MoeConfig",
    "qwen3_next": "Qwen3NextConfig",
}
# Multimodal models, with the type of a text model that names none.
WRAPPERS = {
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "deepseek_v3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# Gemma 4's assistants wrap a text model too. Only they have the key for the main model's width.
_ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
ASSISTED_WIDTH = "backbone_hidden_size"
# The settings of a multimodal model that apply to its text model too.
_OUTER_KEYS = "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", ASSISTED_WIDTH
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


class ModelConfig:
    """Typed access to a configuration. Where a method takes several keys, they are alternative
    spellings of one setting. A null counts as absent, and a setting with no default is required."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self._file = file
        self._warned: set[str] = set()
        self._values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        """Reads config.json. transformers fills in the defaults and resolves the aliases, unless
        the architecture is one that Baton does not run."""
        written = _text_settings(folder)
        if cls(written).text("model_type") not in CONFIG_CLASSES:
            return cls(written)
        config, mistyped = _parse(written)
        aliases = {alias: getattr(config, alias) for alias in config.attribute_map}
        settings = cls(config.to_dict() | aliases | mistyped)
        _warn_of_lost_theta(cls(written), settings)
        return settings

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def _get(self, keys: tuple[str, ...], kinds: tuple[type, ...], default: Any) -> Any:
        """Returns the value of the first of `keys` that is present, after checking its type."""
        key = next((key for key in keys if key in self), keys[0])
        value = self._values.get(key, default)
        if value is None:
            raise SetupError(f"{self._file} lacks {key}.")
        if type(value) not in kinds:
            raise SetupError(f"{self._file}: {key} must be {kinds[0].__name__}, not {value!r}.")
        return value

    def integer(self, *keys: str, default: int | None = None, minimum: int = 1) -> int:
        value = int(self._get(keys, (int,), default))
        if value < minimum:
            raise SetupError(f"{self._file}: {keys[0]} must be at least {minimum}, not {value}.")
        return value

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._get(keys, (float, int), default))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default=default)
        if not 0 < value < math.inf:
            raise SetupError(f"{self._file}: {key} must be above 0, not {value}.")
        return value

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._get(keys, (bool,), default))

    def text(self, *keys: str, default: str | None = None) -> str:
        return str(self._get(keys, (str,), default))

    def integers(self, key: str) -> list[int]:
        """Returns a setting that may be one integer, a list of them or absent, as a list."""
        value = self._get((key,), (list, int), [])
        return [
            ModelConfig({key: item}, self._file).integer(key, minimum=0) for item in _as_list(value)
        ]

    def positives(self, key: str) -> list[float]:
        """Returns a list of numbers above 0, which is empty if it is absent."""
        items = self._get((key,), (list,), [])
        return [ModelConfig({key: item}, self._file).positive(key) for item in items]

    def texts(self, key: str) -> list[str]:
        """Returns a list of strings, which is empty if it is absent."""
        return [
            ModelConfig({key: item}, self._file).text(key)
            for item in self._get((key,), (list,), [])
        ]

    def section(self, *keys: str) -> "ModelConfig":
        """Returns a nested object, which is empty if it is absent."""
        return ModelConfig(self._get(keys, (dict,), {}), self._file)

    def replacing(self, values: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig(self._values | dict(values), self._file)

    def with_rope_of(self, kind: str) -> "ModelConfig":
        """Returns these settings with one kind of layer's `rope_parameters` in place of all."""
        own = self.section("rope_parameters").section(kind)
        own.pass_over("truncate", True)
        return self.replacing({"rope_parameters": {**own._values, "truncate": True}})

    def of_layer(self, number: int) -> "ModelConfig":
        """Returns the settings with one layer's part of `per_layer_config` applied."""
        layers = self.section("per_layer_config")
        own = layers.section(next((key for key in layers if int(key) == number), ""))
        for key in own._values.keys() - _PER_LAYER_KEYS:
            raise SetupError(f"{self._file}: {key} in per_layer_config is not supported.")
        return self.replacing(own._values)

    def require(self, key: str, supported: object) -> None:
        """Refuses any value but `supported`, since the forward pass would silently get it wrong."""
        if self._values.get(key, supported) != supported:
            raise SetupError(f"{self._file}: {key} = {self._values[key]!r} is not supported.")

    def pass_over(self, key: str, assumed: object) -> None:
        """Warns of any value but `assumed`, for a setting that transformers does not read."""
        if self._values.get(key, assumed) != assumed and key not in self._warned:
            self._warned.add(key)
            log.warning("%s: %s is taken to be %r, as in transformers.", self._file, key, assumed)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text_settings(folder: Path) -> dict[str, Any]:
    """Returns config.json as it is written or, for a multimodal model, its text model's part."""
    whole, wrappers = read_json(folder / "config.json"), WRAPPERS | _ASSISTANTS
    if (kind := ModelConfig(whole).text("model_type", default="")) not in wrappers:
        return whole
    if not isinstance(text := whole.get("text_config"), dict):
        raise SetupError("config.json lacks text_config.")
    outer = {key: whole[key] for key in _OUTER_KEYS if whole.get(key) is not None}
    if kind in _ASSISTANTS:
        ModelConfig(whole).integer(ASSISTED_WIDTH)
    return {"model_type": wrappers[kind]} | text | outer


def _parse(written: Mapping[str, Any]) -> tuple["PreTrainedConfig", dict[str, Any]]:
    """Returns transformers' configuration, and the values whose types it would refuse.

    It refuses a null for a flag and 1 for 1.0, which publishers and JSON tools do write. So such
    values go round it, and `ModelConfig` checks the type of each one that is used.
    """
    import transformers
    from huggingface_hub.errors import StrictDataclassFieldValidationError

    config_class = getattr(transformers, CONFIG_CLASSES[written["model_type"]])
    given, mistyped, probe = copy.deepcopy(dict(written)), {}, config_class()
    fields = {field.name for field in dataclasses.fields(probe)}
    for key in given.keys() & (fields | probe.attribute_map.keys()):
        try:
            setattr(probe, key, given[key])
        except StrictDataclassFieldValidationError:
            mistyped[key] = given.pop(key)
    checked = ModelConfig(written)
    checked.section("rope_scaling")
    checked.integer("num_attention_heads", default=1)
    checked.require("configuration_files", None)
    if not written["model_type"].startswith("gemma4"):
        checked.require("per_layer_config", None)
    try:
        return config_class(**given), mistyped
    except Exception as error:  # Its checks raise errors of many kinds.
        reason = " ".join(str(error.__cause__ or error).split())
        raise SetupError(f"config.json: transformers refuses it: {reason}") from None


def _warn_of_lost_theta(written: ModelConfig, settings: ModelConfig) -> None:
    """Warns if `rope_scaling` has displaced a stated `rope_theta`, as it does in transformers."""
    used = settings.section("rope_parameters").number("rope_theta", default=0)
    if used != (stated := written.section("rope_parameters").number("rope_theta", default=used)):
        log.warning(
            "config.json: rope_scaling replaces all of rope_parameters, so rope_theta is %s. "
            'To keep it, add "rope_theta": %s to rope_scaling.',
            *(used, stated),
        )


def suppressed_tokens(folder: Path) -> list[int]:
    """Returns the tokens that an answer must not have, such as those that end an image."""
    file = folder / "generation_config.json"
    stated = ModelConfig(read_json(file) if file.exists() else {}, file.name)
    return stated.integers("suppress_tokens")


def end_tokens(folder: Path) -> frozenset[int]:
    """Returns the tokens that end an answer. Those of generation_config.json replace those of
    config.json."""
    for file in (folder / "generation_config.json", folder / "config.json"):
        whole = ModelConfig(read_json(file) if file.exists() else {}, file.name)
        for stated in (whole, whole.section("text_config")):
            if "eos_token_id" in stated:
                return frozenset(stated.integers("eos_token_id"))
    return frozenset()
