"""Reads a model's RoPE settings, including the kinds of scaling for long contexts."""

import math

import torch

from baton.shared.errors import SetupError
from baton.shared.layers.rope import Rope
from baton.shared.models.config import ModelConfig
from baton.shared.models.exact_math import log, power

_ORIGINAL = "original_max_position_embeddings"


def read_rope(config: ModelConfig, width: int) -> Rope:
    """Returns the configuration's RoPE for a family that always rotates `width` dimensions."""
    rope = _settings(config)
    # Unscaled, such a family passes over the setting.
    if _kind(rope) not in ("default", "proportional"):
        rope.require("partial_rotary_factor", 1)
    return _rope(config, width)


def read_partial_rope(config: ModelConfig, head_dim: int) -> Rope:
    """Returns the RoPE of a family whose configuration says how much of a head is rotated."""
    factor = _settings(config).positive("partial_rotary_factor", default=1)
    if (width := int(head_dim * factor)) not in range(2, head_dim + 1, 2):
        raise SetupError(
            f"config.json: partial_rotary_factor = {factor} must select whole pairs of a head's "
            f"{head_dim} dimensions."
        )
    return _rope(config, width)


def _rope(config: ModelConfig, width: int) -> Rope:
    rope, scale = _settings(config), 1.0
    base = rope.positive("rope_theta")
    frequencies = [power(base, -i / width) for i in range(0, width, 2)]
    match _kind(rope):
        case "default" | "dynamic":  # Dynamic scaling starts beyond max_position_embeddings.
            pass
        case "linear":
            frequencies = [frequency / rope.positive("factor") for frequency in frequencies]
        case "proportional":  # The slowest pairs do not turn at all.
            turning = int(rope.positive("partial_rotary_factor", default=1) * width // 2)
            factor = rope.positive("factor", default=1)
            frequencies = [each / factor * (at < turning) for at, each in enumerate(frequencies)]
        case "llama3":
            frequencies = [_llama3(frequency, rope) for frequency in frequencies]
        case "yarn":
            frequencies, scale = _yarn(frequencies, base, config), _yarn_scale(config)
        case kind:
            raise SetupError(f"config.json: RoPE scaling of type {kind} is not supported.")
    if factors := config.positives("rope_frequency_factors"):  # a GGUF file's form of "llama3"
        if len(factors) != len(frequencies):
            raise SetupError(f"config.json: RoPE needs {width // 2} factors, not {len(factors)}.")
        frequencies = [each / factor for each, factor in zip(frequencies, factors, strict=True)]
    return Rope(torch.tensor(frequencies, dtype=torch.float32), scale)


def softmax_gain(config: ModelConfig) -> float:
    """Returns the factor that DeepSeek's YaRN applies to attention scores."""
    rope = _settings(config)
    weight = 0 if _kind(rope) == "default" else rope.number("mscale_all_dim", default=0)
    return _magnitude(config, weight) ** 2 if weight else 1.0


def context_length(config: ModelConfig) -> int:
    """Returns the model's longest context. With YaRN that may exceed max_position_embeddings,
    because Qwen's users turn YaRN on without raising it."""
    rope, stated = _settings(config), config.integer("max_position_embeddings")
    if _kind(rope) != "yarn":
        return stated
    return max(stated, int(rope.positive(_ORIGINAL) * _factor(config)))


def _settings(config: ModelConfig) -> ModelConfig:
    return config.section("rope_parameters")


def _kind(rope: ModelConfig) -> str:
    return rope.text("rope_type", default="default")


def _factor(config: ModelConfig) -> float:
    """Returns how far the context is stretched. A null means as far as the two lengths say."""
    rope = _settings(config)
    if "factor" in rope:
        return rope.positive("factor")
    return config.integer("max_position_embeddings") / rope.positive(_ORIGINAL)


def _magnitude(config: ModelConfig, weight: float) -> float:
    return 0.1 * weight * log(max(1, _factor(config))) + 1


def _yarn_scale(config: ModelConfig) -> float:
    """Returns the factor that YaRN applies to cosines and sines."""
    rope = _settings(config)
    own, overall = (rope.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    usual = (
        _magnitude(config, own) / _magnitude(config, overall)
        if own and overall
        else _magnitude(config, 1)
    )
    return rope.number("attention_factor", default=usual)


def _yarn(frequencies: list[float], base: float, config: ModelConfig) -> list[float]:
    rope, width = _settings(config), 2 * len(frequencies)
    original = rope.positive(_ORIGINAL)
    if base <= 1:
        raise SetupError(f"config.json: YaRN needs a rope_theta above 1, not {base}.")

    def pair_that_turns(times: float) -> float:
        return width * log(original / (2 * math.pi * times)) / (2 * log(base))

    low = pair_that_turns(rope.number("beta_fast", default=0) or 32)
    high = pair_that_turns(rope.number("beta_slow", default=0) or 1)
    if rope.flag("truncate", default=True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return [
        _slowed(frequency, _factor(config), (pair - low) / (high - low or 1e-3))
        for pair, frequency in enumerate(frequencies)
    ]


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Blends from the frequency itself, at a share of 0, to frequency / factor at 1."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)


def _llama3(frequency: float, rope: ModelConfig) -> float:
    turns = rope.positive(_ORIGINAL) * frequency / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    # Llama 4's settings have low == high, which leaves nothing to blend.
    share = (high - turns) / (high - low) if high > low else float(turns < low)
    return _slowed(frequency, rope.positive("factor"), share)
