import numpy as np
import pytest

from baton.shared.moe.placement import first_placement, imbalance, place
from benchmarks.balance import before_and_after, reference


@pytest.mark.parametrize("seed", range(40))
def test_every_expert_keeps_a_slot_and_no_group_holds_one_twice(seed):
    rng = np.random.default_rng(seed)
    groups, size = rng.integers(2, 9), rng.integers(1, 7)
    experts = rng.integers(size, groups * size + 1)
    placement = first_placement(experts, groups * size - experts)
    for _ in range(3):
        loads = np.floor(rng.pareto(1.5, experts) * rng.choice([0, 3, 1000]))
        kept = loads.copy()
        placement = place(loads, placement, groups)
        assert (loads == kept).all()
        assert set(placement) == set(range(experts))
        assert all(len(set(group)) == size for group in np.reshape(placement, (groups, size)))


def test_hot_experts_are_parted_with_the_fewest_moves():
    loads, start = np.array([9.0, 9, 1, 1, 5, 5]), first_placement(6, 0)
    placement = place(loads, start, 3)
    assert (imbalance(loads, start, 3), imbalance(loads, placement, 3)) == (1.8, 1)
    assert sum(old != new for old, new in zip(start, placement, strict=True)) == 2
    assert place(loads, placement, 3) == placement


def test_spare_slots_go_to_the_hottest_expert():
    loads = np.array([1.0, 1, 1, 1, 40])
    placement = place(loads, first_placement(5, 3), 4)
    assert placement.count(4) == 4
    assert imbalance(loads, placement, 4) == 1


@pytest.mark.layouts
@pytest.mark.exhaustive
def test_balancing_halves_the_excess_of_real_routing_on_other_text():
    before, after = before_and_after(reference(1), steps=8)
    assert after - 1 <= (before - 1) / 2
