"""Ranks are placed on made-up NUMA nodes."""

import os

import pytest

from baton.offline.arguments import options_of
from baton.shared.errors import SetupError
from baton.shared.machine import allowed_cores
from baton.shared.parallel import numa
from tests.support.engines import LocalLLM, greedy
from tests.support.processes import thread_ids

# Linux numbers the second threads of all cores after the first ones.
TWO = [{0, 1, 4, 5}, {2, 3, 6, 7}]
FOUR = [{0, 4}, {1, 5}, {2, 6}, {3, 7}]
ALL = frozenset(range(8))


@pytest.fixture
def make_nodes(tmp_path, monkeypatch):
    def make(nodes):
        for number, cores in enumerate(nodes):
            for name in ("cpulist", *(f"cpu{core}" for core in cores)):
                (tmp_path / "nodes" / f"node{number}" / name).mkdir(parents=True)

    monkeypatch.setattr(numa, "NODES_FOLDER", tmp_path / "nodes")
    return make


@pytest.mark.parametrize(
    ("nodes", "ranks", "expected"),
    [
        (TWO, [ALL] * 2, TWO),
        (TWO, [ALL] * 4, [TWO[0], TWO[0], TWO[1], TWO[1]]),
        (FOUR, [ALL] * 2, TWO),
        ([TWO[0], set(), TWO[1]], [ALL] * 2, TWO),
        (FOUR, [frozenset({0, 3})] * 2, [{0}, {3}]),
        (TWO, [ALL] * 3, None),
        (TWO, [ALL - {7}] * 2, None),
        (TWO, [frozenset({0, 2}), frozenset({1, 3})], None),
        ([ALL], [ALL] * 2, None),
        ([], [ALL] * 2, None),
    ],
    ids=[
        *("one each", "two each", "two nodes each", "a node without cores", "a container's cores"),
        *("uneven ranks", "uneven nodes", "bound by a launcher", "one node", "no NUMA"),
    ],
)
def test_ranks_are_bound_only_if_they_share_the_nodes_evenly(make_nodes, nodes, ranks, expected):
    make_nodes(nodes)
    assert numa.place(ranks) == (expected or ranks)


def test_nodes_can_be_chosen(make_nodes):
    make_nodes(FOUR)
    assert numa.place([ALL] * 2, [3, 1]) == [FOUR[3], FOUR[1]]
    for wrong in ([3], [3, 4]):
        with pytest.raises(SetupError, match=r"2 ranks\. The nodes .* are: 0, 1, 2, 3\."):
            numa.place([ALL] * 2, wrong)


def test_nodes_do_not_decide_the_number_of_gpus():
    with pytest.raises((SetupError, ValueError), match="give the number of GPUs"):
        options_of("model", {"tensor_parallel_size": "auto", "device": "cuda"})


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("settings", "ranks", "node"),
    [({"tensor_parallel_size": "auto"}, 2, 0), ({"numa_bind_nodes": [1]}, 1, 1)],
)
def test_an_engine_binds_its_own_threads_and_not_its_callers(
    make_nodes, tiny, settings, ranks, node
):
    cores, request = allowed_cores(), ([3, 4, 5], greedy(4))
    expected = LocalLLM(tiny).answer(*request)
    make_nodes(nodes := [{core} for core in sorted(cores)[:2]])
    assert options_of(tiny, settings).parallel.layout.ranks == ranks
    before, llm = thread_ids(), LocalLLM(tiny, **settings, threads=2)
    assert llm.answer(*request) == expected
    bound = [os.sched_getaffinity(int(each)) == nodes[node] for each in thread_ids() - before]
    assert sum(bound) >= 3  # the event loop, the step's thread and its helper
    assert allowed_cores() == cores
