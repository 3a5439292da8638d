"""Writes the small files that describe a GGUF model, as a checkpoint's folder would have them.
Loads no torch."""

import json
from pathlib import Path
from typing import Any

from baton.shared.errors import SetupError
from baton.shared.models.gguf.container import Container, read_bytes
from baton.shared.models.gguf.metadata import Metadata
from baton.shared.models.gguf.tokenizer import Vocabulary
from baton.shared.models.gguf.windowed import FULL

ROPE_FACTORS = "rope_freqs.weight"
_HUGE = 1e20


def write_description(model: Container, folder: Path) -> None:
    """Writes the configuration, the sampling defaults and the tokenizer."""
    config = dict(model.config)
    is_fp32 = all(tensor.dtype in ("F32", "I32") for _, tensor in model.tensors.values())
    config["dtype"] = "float32" if is_fp32 else "bfloat16"
    if config["model_type"] == "gemma4_text":
        config["rope_parameters"] = _with_proportional_rope(model)
    elif ROPE_FACTORS in model.tensors:
        config["rope_frequency_factors"] = _rope_factors(model)
    vocabulary = Vocabulary(model.metadata)
    generation = _sampling(model.metadata) | {"eos_token_id": vocabulary.end_tokens()}
    if suppressed := vocabulary.suppressed_tokens():
        generation["suppress_tokens"] = suppressed
    _write(folder / "config.json", config)
    _write(folder / "generation_config.json", generation)
    _write_tokenizer(vocabulary, folder)


def write_tokenizer(first_shard: Path, folder: Path) -> None:
    """Writes only the tokenizer, for which the other shards and the architecture do not matter."""
    _write_tokenizer(Vocabulary(Container.metadata_of(first_shard)), folder)


def _write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    _write(folder / "tokenizer.json", vocabulary.tokenizer_json())
    _write(folder / "tokenizer_config.json", vocabulary.tokenizer_config())


def _sampling(metadata: Metadata) -> dict[str, Any]:
    """Returns the sampling defaults, which the converter copies from generation_config.json."""
    sampling = metadata.section("general.sampling")
    values = {
        "temperature": sampling.optional("temp", float),
        "top_k": sampling.optional("top_k", int),
        "top_p": sampling.optional("top_p", float),
        "min_p": sampling.optional("min_p", float),
        "repetition_penalty": sampling.optional("penalty_repeat", float),
    }
    return {key: value for key, value in values.items() if value is not None}


def _with_proportional_rope(model: Container) -> dict[str, Any]:
    """In Gemma 4's layers without a window, the converter stops the pairs that do not turn by
    dividing their frequencies by a huge factor."""
    factors, ropes = _rope_factors(model), model.config["rope_parameters"]
    settings = model.metadata.section(model.metadata.get("general.architecture", str))
    pairs = settings.size("attention.key_length") // 2
    turning = factors.count(1)
    if len(factors) != pairs or not turning or min(factors[turning:], default=_HUGE) < _HUGE:
        raise SetupError(
            f"{model.files[0]}: the tensor {ROPE_FACTORS} must have {pairs} factors, of which the "
            "first are 1 and the others stop RoPE."
        )
    share = min(1, (turning + 0.5) / pairs)  # The number of pairs is rounded down from it.
    own = {"rope_type": "proportional", "partial_rotary_factor": share}
    return dict(ropes) | {FULL: ropes[FULL] | own}


def _rope_factors(model: Container) -> list[float]:
    if ROPE_FACTORS not in model.tensors:
        raise SetupError(f"{model.files[0]} lacks the tensor {ROPE_FACTORS}.")
    file, tensor = model.tensors[ROPE_FACTORS]
    if tensor.dtype != "F32":
        raise SetupError(f"{file}: the tensor {tensor.name} must be F32, not {tensor.dtype}.")
    return list(map(float, read_bytes(file, tensor.offset, tensor.size).view("<f4")))


def _write(file: Path, value: dict[str, Any]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(value))
    except OSError as error:
        raise SetupError(
            f"Cannot write {file}: {error.strerror}. TMPDIR chooses the folder."
        ) from None
