"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.config import ModelConfig
from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [width / 2]
    scale: float = 1.0

    @classmethod
    def of(cls, config: ModelConfig, width: int) -> "Rope":
        """Reads publishers' `rope_scaling` and transformers 5's `rope_parameters` alike."""
        rope = config.section("rope_parameters", "rope_scaling")
        base = rope.number("rope_theta", default=config.number("rope_theta", default=1e4))
        # In doubles, so that every machine rounds to the same fp32.
        frequencies = [base ** (-i / width) for i in range(0, width, 2)]
        match rope.text("rope_type", "type", default="default"):
            case "default":
                pass
            case "linear":
                frequencies = [frequency / rope.number("factor") for frequency in frequencies]
            case "llama3":
                frequencies = [_llama3(frequency, rope) for frequency in frequencies]
            case kind:
                raise SetupError(f"config.json: RoPE scaling of type {kind} is not supported.")
        return cls(torch.tensor(frequencies, dtype=torch.float32))

    def angles(self, ops: Ops) -> Tensor:
        return ops.rotary_angles(self.frequencies, self.scale)


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Blends from the frequency itself, at a share of 0, to frequency / factor at 1."""
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)


def _llama3(frequency: float, rope: ModelConfig) -> float:
    turns = rope.integer("original_max_position_embeddings") * frequency / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _slowed(frequency, rope.number("factor"), (high - turns) / (high - low))
