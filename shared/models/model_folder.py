"""Which of a folder's files belong to its model. Loads neither torch nor transformers."""

import fnmatch
import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from baton.shared.errors import SetupError

DEEPSEEK_V4_ENCODER = "encoding/encoding_dsv4.py"  # It is read for its wording, and never run.
SETTINGS = ["*.json", "*.jinja", "additional_chat_templates/*.jinja", DEEPSEEK_V4_ENCODER]
# transformers builds the tokenizer from one of these if there is no tokenizer.json.
VOCABULARIES = ["*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
# Every small file that the configuration, the tokenizer or the chat template may need.
DESCRIPTION = SETTINGS + VOCABULARIES
# Those of them that belong to the tokenizer and the chat template.
TOKENIZER_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("chat_template.json", *SETTINGS[1:], *VOCABULARIES),
]

_INDEX = ".index.json"
# The first of these that exists decides the weights, in transformers' order.
_WEIGHTS = [
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
]
# msModelSlim's index comes first, because it also names the shards of the MTP layer.
_ASCEND_WEIGHTS = [f"quant_model_weight*.safetensors{_INDEX}", "quant_model_weight*.safetensors"]
# AutoGPTQ puts the bits and the group size in the name.
_GPTQ_WEIGHTS = [f"gptq_model-*.safetensors{_INDEX}", "gptq_model-*g.safetensors"]
# The parts for images and sound, with or without `model.` before them.
_OTHER_MEDIA = ("vision_", "mm_projector.", "visual.", "embed_vision.", "audio_", "embed_audio.")
_QUANTIZATION_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return value


def ascend_descriptions(folder: Path) -> list[Path]:
    """Returns the description files that mark an export from Ascend's msModelSlim. Such exports
    name their weight files differently."""
    return sorted(folder.glob("quant_model_description*.json"))


def quantization_files(folder: Path) -> list[Path]:
    """Returns the file in which a quantiser left its settings, unless config.json has them."""
    found = [folder / name for name in _QUANTIZATION_FILES if (folder / name).is_file()]
    if found and (read_json(folder / "config.json").get("quantization_config") is not None):
        return []
    return found[:1]


def model_files(folder: Path) -> list[Path]:
    """Returns the files that decide what the model computes."""
    described = ascend_descriptions(folder)[:1] or quantization_files(folder)
    return [folder / "config.json", *weight_files(folder), *described]


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that hold the weights. A shard that an index names may be missing."""
    present = [path.name for path in folder.iterdir() if path.is_file()]
    return [folder / name for name in weight_names(folder, present)]


def weight_names(folder: Path, present: Collection[str]) -> list[str]:
    """Chooses the weight files among those `present`. Only the JSON files must be in `folder`."""
    config = folder / "config.json"
    if stated := read_json(config).get("transformers_weights"):
        return _with_shards(folder, _checked_name(stated, config))
    for pattern in _ASCEND_WEIGHTS * bool(ascend_descriptions(folder)) + _WEIGHTS + _GPTQ_WEIGHTS:
        if found := sorted(fnmatch.filter(present, pattern)):
            if pattern in _GPTQ_WEIGHTS and len(found) > 1:
                raise SetupError(f"{folder} has several models: {', '.join(found)}. Keep one.")
            return _with_shards(folder, found[0]) if pattern.endswith(_INDEX) else found
    raise SetupError(f"{folder} has no weights. It needs one of {', '.join(_WEIGHTS)}.")


def _with_shards(folder: Path, name: str) -> list[str]:
    """Returns the shards of the text model that an index names, or the file itself if it is no
    index."""
    if not name.endswith(_INDEX):
        return [name]
    shards = read_json(folder / name).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise SetupError(f"{folder / name} has no weight_map from tensors to files.")
    needed = (v for k, v in shards.items() if not k.removeprefix("model.").startswith(_OTHER_MEDIA))
    distinct = {str(shard): shard for shard in needed}
    return sorted(_checked_name(shard, folder / name) for shard in distinct.values())


def _checked_name(name: object, source: Path) -> str:
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise SetupError(f"{source} names {name!r}, which is no file inside the model's folder.")
    return name
