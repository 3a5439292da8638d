"""Token movement: to the experts, and back to the tokens' owner."""

from typing import Protocol

from torch import Tensor

from baton.shared.moe.experts import Experts
from baton.shared.ops.interface import Ops


class Exchange(Protocol):
    def round_trip(self, ops: Ops, x: Tensor, choices: Tensor, experts: Experts) -> Tensor:
        """Each choice's output, [rows, chosen, hidden]. They come back unsummed, so that their
        order of summation does not depend on where the experts are."""


class LocalExchange:
    """All experts are in this process, so nothing moves."""

    def round_trip(self, ops: Ops, x: Tensor, choices: Tensor, experts: Experts) -> Tensor:
        return experts(ops, x, choices)
