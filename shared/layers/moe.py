"""The mixture-of-experts layer: route, exchange, combine."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.linear import JoinedLinear
from baton.shared.layers.mlp import MLP
from baton.shared.layers.norm import Norm
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.interface import Matrices, Ops, Routing, RoutingRule


@dataclass(frozen=True)
class Router:
    """Chooses each token's experts and their weights."""

    gate: Matrices
    rule: RoutingRule
    bias: Tensor | None = None
    norm: Norm | None = None  # of its input
    scale: float = 1.0  # of its logits
    gains: Tensor | None = None  # for each expert's weight

    def __call__(self, ops: Ops, x: Tensor, fixed: Tensor | None = None) -> Routing:
        logits = ops.linear(self.norm(ops, x) if self.norm else x, self.gate, self.scale)
        return ops.route(logits, self.rule, self.bias, self.gains, fixed)


@dataclass(frozen=True)
class Experts:
    """One layer's experts on this rank: a slice of the outputs of each expert in its group."""

    gate_up: JoinedLinear
    down: Matrices
    expert_map: ExpertMap

    @property
    def tensors(self) -> list[Tensor]:
        """All the weights. The first dimension of each is the slot."""
        return [tensor for each in (*self.gate_up.parts, self.down) for tensor in each.tensors]

    def __call__(
        self, ops: Ops, x: Tensor, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        """Returns the chosen experts' unweighted outputs, as [rows, chosen, slice of hidden]."""
        inner = self.gate_up.grouped(ops, x, choices, sources)
        group, width = self.expert_map.rank_info.etp_group, self.down.format.inputs
        return ops.grouped_linear(ops.comm.gather_columns(inner, group, width), self.down, choices)


@dataclass(frozen=True)
class MoE:
    """A feed-forward layer of routed experts, with an optional shared expert."""

    router: Router
    experts: Experts
    shared: MLP | None = None  # sees every token, with no routing weight
    norm: Norm | None = None  # of the experts' input, which the router does not see

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        scale: float = 1.0,
        residual: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> Tensor:
        """Returns residual + scale * the layer's output. `fixed` has each row's experts, if the
        router only weighs them. All ranks of a replica have the same rows, so each sends only its
        shard of them to the experts."""
        if self.shared:
            residual = self.shared(ops, x, scale, residual)
        tp_group = self.experts.expert_map.rank_info.tp_group
        x = ops.comm.shard_rows(x, tp_group)
        residual, fixed = (
            None if each is None else ops.comm.shard_rows(each, tp_group)
            for each in (residual, fixed)
        )
        routing = self.router(ops, x, fixed)
        ops.count(routing.choices, self.experts.expert_map.loads)
        if ops.choices is not None:
            ops.choices.append(routing.choices)
        outputs = self._outputs(ops, self.norm(ops, x) if self.norm else x, routing.choices)
        return ops.comm.gather_rows(
            ops.combine(outputs, routing.weights, scale, residual), tp_group
        )

    def _outputs(self, ops: Ops, x: Tensor, choices: Tensor) -> Tensor:
        """Returns each chosen expert's output. They come back unsummed, so that the order of
        summation is the same wherever the experts ran."""
        expert_map = self.experts.expert_map
        if expert_map.rank_info.world.size == 1:
            return self.experts(ops, x, choices)
        return ops.comm.run_experts(x, choices, expert_map, lambda work: self.experts(ops, *work))
