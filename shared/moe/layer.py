"""The mixture-of-experts layer: route, exchange, combine."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.mlp import MLP
from baton.shared.moe.experts import Experts
from baton.shared.moe.routing import Router
from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class MoE:
    router: Router
    experts: Experts
    shared: MLP | None = None  # sees every token, with no routing weight

    def __call__(self, ops: Ops, x: Tensor, scale: float, residual: Tensor) -> Tensor:
        """A replica's ranks all have the same rows, so each takes only a share to the experts."""
        if self.shared:
            residual = self.shared(ops, x, scale, residual)
        replica = self.experts.directory.rank_info.replica
        x, residual = ops.move.own_rows(x, replica), ops.move.own_rows(residual, replica)
        routing = self.router(ops, x)
        ops.count(routing.choices, self.experts.directory.loads)
        outputs = self._outputs(ops, x, routing.choices)
        return ops.move.gather_rows(ops.combine(outputs, routing.weights, scale, residual), replica)

    def _outputs(self, ops: Ops, x: Tensor, choices: Tensor) -> Tensor:
        """They come back unsummed, so their order of summation is the same wherever they ran."""
        directory = self.experts.directory
        if directory.rank_info.everyone.size == 1:
            return self.experts(ops, x, choices)
        return ops.move.round_trip(x, choices, directory, lambda work: self.experts(ops, *work))
