"""What each rank holds, and the layouts in which it cannot."""

import itertools
import re

import pytest

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from baton.shared.parallel.layout import Dimensions, ParallelLayout, RankInfo, check_layout, nearest
from tests.support.processes import peak_bytes, ranks_of
from tests.support.servers import SCRIPT, run_baton
from tests.support.tiny import make_tiny

GRANITE = Dimensions(heads=16, kv_heads=(8,), experts=32, dense_width=1024, expert_width=512)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its experts fill whole tiles even in 16 slices, as real ones do. They take 201 MB."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "n_routed_experts": 32}
    sizes |= {"vocab_size": 512, "num_hidden_layers": 2, "num_nextn_predict_layers": 0}
    return str(make_tiny("deepseek_v3", tmp_path_factory.mktemp("wide"), **sizes))


@pytest.mark.parametrize(
    "layout",
    [
        ParallelLayout(16, 1, 1),
        ParallelLayout(16, 1, 16),
        ParallelLayout(2, 2, 2),
        ParallelLayout(2, 4, 1, redundant=8),
    ],
)
def test_a_rank_holds_its_share_of_the_experts(wide, layout):
    def expert_bytes(rank_info):
        (experts,) = ModelPlan(ModelOptions(wide, "bfloat16"), rank_info).load().decoder.experts
        return sum(tensor.nbytes for tensor in experts.tensors)

    share = (32 + layout.redundant) * 3 * 1024 * 512 * 2 / layout.ranks
    assert [expert_bytes(RankInfo(layout, rank)) for rank in (0, layout.ranks - 1)] == [share] * 2


@pytest.mark.slow
def test_no_rank_loads_the_whole_even_while_packing(servers, wide, tiny):
    def peaks(model):
        worker = servers.start(
            "serve", model, "-tp", 4, "-ep", "--max-model-len", 64, program=SCRIPT
        )
        return [peak_bytes(process.pid) for process in ranks_of(worker)]

    extra = [large - small for large, small in zip(peaks(wide), peaks(tiny), strict=True)]
    assert max(extra) < 201e6 / 2


@pytest.mark.parametrize(
    ("layout", "cause", "advice"),
    [
        (ParallelLayout(3, 1, 3), "16 attention heads", "-tp 2 -dp 1"),
        (ParallelLayout(7, 2, 1), "16 attention heads", "-tp 8 -dp 2 --enable-expert-parallel"),
        (ParallelLayout(4, 1, 3), "does not divide the 4 ranks", "-tp 4 -dp 1"),
        (ParallelLayout(1, 3, 1), "32 experts do not divide", "-tp 1 -dp 3"),
        (ParallelLayout(8, 1, 1, 7), "7 redundant ones", "num_redundant_experts=8"),
        (ParallelLayout(2, 1, 1, 34), "hold one twice", "num_redundant_experts=32"),
    ],
)
def test_an_impossible_layout_names_its_cause_and_the_nearest(layout, cause, advice):
    with pytest.raises(SetupError, match=f"{cause}.*{re.escape(advice)}\\.$"):
        check_layout(layout, GRANITE)


@pytest.mark.parametrize("model", [GRANITE, Dimensions(9, (3,), 0, 576, 576)])
def test_the_nearest_layout_works_and_a_working_one_is_its_own_nearest(model):
    for sizes in itertools.product((1, 2, 3, 6, 32), (1, 2, 5), (1, 2, 3, 4), (0, 3, 8)):
        layout = nearest(ParallelLayout(*sizes), model)
        check_layout(layout, model)
        assert nearest(layout, model) == layout


def test_an_impossible_layout_is_refused_before_any_rank_starts(tiny):
    done = run_baton("serve", tiny, "--port", 0, "-tp", 5, "-ep")
    assert done.stderr.endswith("that works is -tp 4 -dp 1 --enable-expert-parallel.\n")
    assert "Starting" not in done.stderr
