"""Reads a model's RoPE settings, including the kinds of scaling for long contexts."""

import math

import torch

from baton.shared.errors import SetupError
from baton.shared.layers.rope import Rope
from baton.shared.models.config import ModelConfig


def read_rope(config: ModelConfig, width: int) -> Rope:
    """Returns the configuration's RoPE for `width` rotated dimensions."""
    rope, scale = _settings(config), 1.0
    base = rope.number("rope_theta", default=config.number("rope_theta", default=1e4))
    # In doubles, so that every machine rounds to the same fp32.
    frequencies = [base ** (-i / width) for i in range(0, width, 2)]
    match _kind(rope):
        case "default":
            pass
        case "linear":
            frequencies = [frequency / rope.number("factor") for frequency in frequencies]
        case "llama3":
            frequencies = [_llama3(frequency, rope) for frequency in frequencies]
        case "yarn":
            frequencies, scale = _yarn(frequencies, base, config), _yarn_scale(rope)
        case kind:
            raise SetupError(f"config.json: RoPE scaling of type {kind} is not supported.")
    return Rope(torch.tensor(frequencies, dtype=torch.float32), scale)


def softmax_gain(config: ModelConfig) -> float:
    """Returns the factor that DeepSeek's YaRN applies to attention scores."""
    rope = _settings(config)
    return _magnitude(rope, rope.number("mscale_all_dim", default=0)) ** 2


def context_length(config: ModelConfig) -> int:
    """Returns the model's longest context. With YaRN that may exceed max_position_embeddings,
    because Qwen's users turn YaRN on without raising it."""
    rope, stated = _settings(config), config.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", default=0, minimum=0)
    return max(stated, int(original * rope.number("factor"))) if _kind(rope) == "yarn" else stated


def _settings(config: ModelConfig) -> ModelConfig:
    """Returns the RoPE section, which transformers 5 and model publishers name differently."""
    return config.section("rope_parameters", "rope_scaling")


def _kind(rope: ModelConfig) -> str:
    return rope.text("rope_type", "type", default="default")


def _magnitude(rope: ModelConfig, weight: float) -> float:
    return 0.1 * weight * math.log(max(1, rope.number("factor", default=1))) + 1


def _yarn_scale(rope: ModelConfig) -> float:
    """Returns the factor that YaRN applies to cosines and sines."""
    own, overall = (rope.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    usual = (
        _magnitude(rope, own) / _magnitude(rope, overall)
        if own and overall
        else _magnitude(rope, 1)
    )
    return rope.number("attention_factor", default=usual)


def _yarn(frequencies: list[float], base: float, config: ModelConfig) -> list[float]:
    rope, width = _settings(config), 2 * len(frequencies)
    rope.require("truncate", True)
    stated = config.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", default=stated)

    def pair_that_turns(times: float) -> float:
        return width * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(math.floor(pair_that_turns(rope.number("beta_fast", default=32))), 0)
    high = min(math.ceil(pair_that_turns(rope.number("beta_slow", default=1))), width - 1)
    return [
        _slowed(frequency, rope.number("factor"), (pair - low) / max(high - low, 1e-3))
        for pair, frequency in enumerate(frequencies)
    ]


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Blends from the frequency itself, at a share of 0, to frequency / factor at 1."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)


def _llama3(frequency: float, rope: ModelConfig) -> float:
    turns = rope.integer("original_max_position_embeddings") * frequency / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _slowed(frequency, rope.number("factor"), (high - turns) / (high - low))
