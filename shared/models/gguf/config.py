"""Turns a GGUF file's metadata back into the config.json that llama.cpp's converter read."""

import logging
from collections.abc import Collection

from baton.shared.errors import SetupError
from baton.shared.models.gguf import architectures, windowed
from baton.shared.models.gguf.architectures import Config
from baton.shared.models.gguf.metadata import Metadata

log = logging.getLogger(__name__)

ARCHITECTURES = architectures.ARCHITECTURES | windowed.ARCHITECTURES
_WIDTHS_BY_LAYER = "gemma4", "gemma4-assistant"


def _architecture(metadata: Metadata) -> str:
    """Returns the file's architecture, after checking that it is a model that Baton runs."""
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise SetupError(f"{metadata.source} is of the type {kind}, not a model.")
    if (name := metadata.get("general.architecture", str)) not in ARCHITECTURES:
        raise SetupError(
            f"{metadata.source}: the architecture {name} is not supported. In GGUF files these "
            f"are: {', '.join(sorted(ARCHITECTURES))}."
        )
    return name


def config_of(metadata: Metadata, tensors: Collection[str]) -> Config:
    """Returns the configuration of a model with these tensors. Any setting of the architecture
    that goes unread is refused, since it could change the answer."""
    name = _architecture(metadata)
    settings = metadata.section(name)
    tokens = len(metadata.array("tokenizer.ggml.tokens", str))
    config = {
        "vocab_size": settings.get("vocab_size", int, tokens),
        "tie_word_embeddings": "output.weight" not in tensors,
        **_common(settings),
        **({} if name in _WIDTHS_BY_LAYER else _widths(settings)),
    }
    config |= ARCHITECTURES[name](settings, config, tensors)
    window = settings.get("attention.sliding_window", int, 0)
    if "sliding_window" not in config and 0 < window < config["max_position_embeddings"]:
        log.warning(
            "%s states a window of %d tokens, but %s has none, as in llama.cpp. "
            "--max-model-len %d keeps requests within it.",
            *(metadata.source, window, name, window),
        )
    settings.refuse_unread()
    metadata.section("prism").refuse_unread()  # Such weights expect rotated activations.
    return config


def _common(settings: Metadata) -> Config:
    heads, context = settings.size("attention.head_count"), settings.size("context_length")
    settings.require("attention.causal", True)
    settings.pass_over("tensor_data_layout", "rope.scaling.finetuned")
    return {
        "hidden_size": settings.size("embedding_length"),
        "max_position_embeddings": context,
        "num_attention_heads": heads,
        "num_hidden_layers": settings.size("block_count"),
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings, context),
    }


def _widths(settings: Metadata) -> Config:
    heads = settings.size("attention.head_count")
    return {
        "intermediate_size": settings.optional("feed_forward_length", int),
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
    }


def _rope(settings: Metadata, context: int) -> Config:
    """Llama 3's scaling is not here but in the tensor rope_freqs."""
    rope: Config = {
        "rope_type": "default",
        "rope_theta": settings.get("rope.freq_base", float, 10000.0),
    }
    kind = settings.get("rope.scaling.type", str, "linear")
    older = settings.get("rope.scale_linear", float, 0.0)
    factor = settings.get("rope.scaling.factor", float, older) or 1.0
    original = settings.get("rope.scaling.original_context_length", int, context)
    settings.require("rope.scaling.attn_factor", 1)
    if kind == "none" or (kind == "linear" and factor == 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    settings.require("rope.scaling.type", "yarn")
    settings.require("rope.scaling.yarn_ext_factor", 1)
    optional = {
        "attention_factor": settings.optional("rope.scaling.yarn_attn_factor", float),
        "beta_fast": settings.optional("rope.scaling.yarn_beta_fast", float),
        "beta_slow": settings.optional("rope.scaling.yarn_beta_slow", float),
        "truncate": settings.optional("rope.scaling.yarn_truncate", bool),
    }
    stated = {key: value for key, value in optional.items() if value is not None}
    return rope | stated | {"original_max_position_embeddings": original}
