"""Expert arithmetic. It knows nothing of where tokens come from."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Matrices, Ops


@dataclass(frozen=True)
class Experts:
    gate_up: Matrices
    down: Matrices

    def __call__(self, ops: Ops, x: Tensor, choices: Tensor) -> Tensor:
        """[rows, chosen, hidden], unweighted."""
        return ops.grouped_linear(ops.grouped_linear(x, self.gate_up, choices), self.down, choices)
