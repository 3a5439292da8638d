"""The mixture-of-experts layer: route, exchange, combine."""

from dataclasses import dataclass, field

from torch import Tensor

from baton.shared.layers.mlp import MLP
from baton.shared.moe.exchange import Exchange, LocalExchange
from baton.shared.moe.experts import Experts
from baton.shared.moe.routing import Router
from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class MoE:
    router: Router
    experts: Experts
    shared: MLP | None = None  # sees every token, with no routing weight
    exchange: Exchange = field(default_factory=LocalExchange)

    def __call__(self, ops: Ops, x: Tensor, scale: float, residual: Tensor) -> Tensor:
        routing = self.router(ops, x)
        outputs = self.exchange.round_trip(ops, x, routing.choices, self.experts)
        if self.shared:
            residual = self.shared(ops, x, scale, residual)
        return ops.combine(outputs, routing.weights, scale, residual)
