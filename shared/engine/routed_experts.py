"""Which experts each token was routed to, for the requests that ask.

A step with such a request runs a second form of the forward pass. It is needed because the usual
one drops most rows before the last layer's router, and it gives the same bits.
"""

import functools
import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.shared.layers.decoder import Decoder
from baton.shared.layers.moe import MoE
from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class ExpertFormat:
    """A token's experts are [layers, chosen], best first. As in vLLM, a dense layer has zeros."""

    layers: int
    routed: list[int]  # the layers that have experts
    chosen: int
    dtype: np.dtype[np.uint8] | np.dtype[np.uint16]

    @classmethod
    def of(cls, decoder: Decoder) -> "ExpertFormat | None":
        """Returns None for a model without experts."""
        blocks = {
            number: block
            for number, layer in enumerate(decoder.layers)
            for block in layer.feed_forwards
            if isinstance(block, MoE)
        }
        if not (first := next(iter(blocks.values()), None)):
            return None
        is_small = len(first.experts.expert_map.loads) <= 256
        dtype = np.dtype(np.uint8) if is_small else np.dtype(np.uint16)
        return cls(len(decoder.layers), list(blocks), first.router.rule.chosen, dtype)

    @property
    def token_bytes(self) -> int:
        return self.layers * self.chosen * self.dtype.itemsize

    def split(self, result: Tensor) -> tuple[Tensor, bytes]:
        """Takes the result of `hidden_and_experts` apart."""
        width = result.shape[1] - len(self.routed) * self.chosen
        experts = np.zeros((len(result), self.layers, self.chosen), self.dtype)
        choices = result[:, width:].view(torch.int32).cpu().numpy()
        experts[:, self.routed] = choices.reshape(len(result), len(self.routed), self.chosen)
        return result[:, :width].contiguous(), experts.tobytes()

    def as_npy(self, rows: bytes) -> bytes:
        file = io.BytesIO()
        np.save(file, np.frombuffer(rows, self.dtype).reshape(-1, self.layers, self.chosen))
        return file.getvalue()


def hidden_and_experts(decoder: Decoder, ops: Ops) -> Tensor:
    """A forward pass that returns each row's hidden state, and then its experts in each layer.
    Those are only copied, so they can travel as floats with the bits of their numbers."""
    choices: list[Tensor] = []
    ops.choices = choices
    hidden, group = decoder.hidden(ops), decoder.experts[0].expert_map.rank_info.tp_group
    own_rows = ops.comm.shard_rows(hidden, group)  # A rank has routed only these.
    experts = functools.reduce(ops.concat, [each.view(torch.float32) for each in choices])
    return ops.comm.gather_rows(ops.concat(own_rows, experts), group)


class ExpertLog:
    """The experts of one sequence's tokens, from the position `start` on."""

    def __init__(self, form: ExpertFormat, start: int) -> None:
        self.form, self.start = form, start
        self._rows = bytearray()

    @property
    def end(self) -> int:
        """The next position, which must be computed even if the prefix cache has it."""
        return self.start + len(self._rows) // self.form.token_bytes

    def add(self, start: int, count: int, rows: bytes) -> None:
        """Takes what is new among the first `count` rows of a step from `start`."""
        assert start <= self.end
        size = self.form.token_bytes
        self._rows += rows[(self.end - start) * size : count * size]

    def before(self, position: int) -> bytes:
        return bytes(self._rows[: max(0, position - self.start) * self.form.token_bytes])
