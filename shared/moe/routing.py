"""Which experts a token goes to, and with what weights."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Matrices, Ops, Routing, RoutingRule


@dataclass(frozen=True)
class Router:
    gate: Matrices
    rule: RoutingRule
    bias: Tensor | None = None

    def __call__(self, ops: Ops, x: Tensor) -> Routing:
        return ops.route(ops.linear(x, self.gate), self.rule, self.bias)
