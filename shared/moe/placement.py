"""Decides which expert goes in which slot, as pure functions of the loads."""

import numpy as np
from numpy.typing import NDArray

# The expert in each slot. Each expert group has an equal run of slots, and no expert twice.
Placement = tuple[int, ...]
Loads = NDArray[np.float64]  # [experts]

_NEGLIGIBLE = 1e-3  # the least gain that is worth a swap, over a group's mean load


def first_placement(experts: int, redundant: int) -> Placement:
    """Returns the placement at start-up: the experts in order, then the redundant copies."""
    return tuple(slot % experts for slot in range(experts + redundant))


def imbalance(loads: Loads, placement: Placement, groups: int) -> float:
    """Returns the busiest group's load over the mean. An expert's copies share its load equally."""
    totals = _slot_loads(loads, np.reshape(placement, (groups, -1))).sum(1)
    return float(totals.max() / totals.mean()) if totals.any() else 1.0


def place(loads: Loads, current: Placement, groups: int) -> Placement:
    """Returns a better placement for these loads. It improves on `current` step by step, so that
    experts which are well placed need not move."""
    slots = np.reshape(current, (groups, -1))
    while _replicate(loads, slots):
        pass
    while _swap(loads, slots):
        pass
    return tuple(slots.ravel().tolist())


def _slot_loads(loads: Loads, slots: NDArray[np.int64]) -> Loads:
    return np.asarray((loads / np.bincount(slots.ravel()))[slots])


def _replicate(loads: Loads, slots: NDArray[np.int64]) -> bool:
    """Gives the expert with the most load on each copy a redundant slot that another expert needs
    less. Returns whether it did."""
    copies = np.bincount(slots.ravel())
    each = np.where(copies < len(slots), loads / copies, 0)
    hot = each.argmax()
    without = np.where(copies > 1, loads / np.maximum(copies - 1, 1), np.inf)[slots]
    without[(slots == hot).any(1)] = np.inf
    if without.min() >= each[hot]:
        return False
    slots.flat[without.argmin()] = hot
    return True


def _swap(loads: Loads, slots: NDArray[np.int64]) -> bool:
    """Swaps the two experts that best relieve the busiest group. Returns whether any swap
    helped."""
    each = _slot_loads(loads, slots)
    totals = each.sum(1)
    busiest = totals.argmax()
    # [the busiest group's slot, another group, that group's slot]
    relief = each[busiest][:, None, None] - each
    peaks = np.maximum(totals[busiest] - relief, totals[:, None] + relief)
    same = slots[busiest][:, None, None] == slots
    peaks[same.any(2, keepdims=True) | same.any(0)] = np.inf
    if peaks.min() >= totals[busiest] - _NEGLIGIBLE * totals.mean():
        return False
    mine, group, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
    slots[busiest, mine], slots[group, theirs] = slots[group, theirs], slots[busiest, mine]
    return True
