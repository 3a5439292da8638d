import numpy as np

from baton.shared.moe.balancer import Balancer, FetchExperts, SwitchExperts
from baton.shared.options import Balancing
from baton.shared.parallel.layout import ParallelLayout

EVEN, SKEWED = [5, 5, 5, 5], [9, 9, 1, 1]


class Steps:
    def __init__(self, options):
        self.balancer = Balancer(ParallelLayout(dp=2), 2, 4, options)
        self._counted = np.zeros((2, 4), np.uint32)

    def run(self, *layers, fetched=True):
        """The kinds of the moves that precede the next step."""
        self._counted = self._counted + np.array(layers, np.uint32)
        self.balancer.record(self._counted)
        return [type(move) for move in self.balancer.actions(fetched)]


def test_only_the_window_counts_even_when_the_counters_wrap():
    steps = Steps(Balancing(window=2))
    steps.run(*[[2**32 - 12] * 2 + [0] * 2] * 2)
    seen = [(steps.run(loads, loads), steps.balancer.imbalance)[1] for loads in [EVEN, SKEWED] * 2]
    assert seen[0] > 1.99
    assert seen[1:] == [1.4] * 3


def test_a_layer_moves_when_it_is_due_and_would_gain():
    steps = Steps(Balancing(window=4, interval=2))
    assert [steps.run(EVEN, SKEWED) for _ in range(4)] == [
        [],
        [FetchExperts, SwitchExperts],
        [],
        [],
    ]
    assert steps.balancer.imbalance == 1


def test_in_the_background_a_switch_waits_for_every_rank():
    steps = Steps(Balancing(interval=1, background=True))
    assert steps.run(SKEWED, SKEWED) == [FetchExperts]
    assert steps.run(SKEWED, SKEWED, fetched=False) == []
    assert steps.balancer.imbalance == 1.8
    assert steps.run(SKEWED, SKEWED) == [SwitchExperts, FetchExperts]
    assert steps.run(SKEWED, SKEWED) == [SwitchExperts]
    assert steps.balancer.imbalance == 1
