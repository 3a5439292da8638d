import math
import random
from collections import Counter

import pytest
import torch

from baton.shared.ops.interface import Draw, RoutingRule
from tests.support.kernels import REFERENCE, run

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])


@pytest.mark.parametrize(
    ("draw", "shares"),
    [
        (Draw(1, 0, 1, 0, 0), [5, 40, 10, 25, 20]),
        (Draw(0.5, 0, 1, 0, 0), [25, 1600, 100, 625, 400]),
        (Draw(1, 2, 1, 0, 0), [0, 40, 0, 25, 0]),
        (Draw(1, 0, 0.7, 0, 0), [0, 40, 0, 25, 20]),
        (Draw(1, 3, 0.7, 0, 0), [0, 40, 0, 25, 0]),
        (Draw(1, 0, 1, 0.2, 0), [0, 40, 10, 25, 20]),
        (Draw(1, 0, 1e-9, 0, 0), [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_cut_distribution(native, draw, shares):
    draws = [draw._replace(uniform=i / 1000) for i in range(1000)]
    for backend in (native, REFERENCE):
        counts = Counter(backend.sample(PROBABILITIES.log().repeat(1000, 1), draws))
        for token, share in enumerate(shares):
            assert counts[token] == pytest.approx(
                1000 * share / sum(shares), abs=1.1 if share else 0
            )


def test_random_draws_agree_with_torch(native):
    rng, logits = random.Random(0), 4 * torch.randn(60, 5003)
    logits[:, ::7] = -math.inf
    pick = rng.choice
    draws = [
        Draw(pick([0, 0.3, 1.5]), pick([0, 1, 50]), pick([1, 0.9]), pick([0, 0.01]), rng.random())
        for _ in logits
    ]
    assert native.sample(logits, draws) == REFERENCE.sample(logits, draws)


@pytest.mark.parametrize("spread", [0, 1e-3, 1, 30])
def test_a_nucleus_is_walked_in_order_of_rank_however_flat(native, spread):
    rng, logits = random.Random(0), spread * torch.randn(40, 3001)
    draws = [Draw(1, 0, rng.uniform(0.5, 1), 0, rng.random()) for _ in logits]
    assert native.sample(logits, draws) == REFERENCE.sample(logits, draws)


@pytest.mark.parametrize("vocabulary", [1024, 1025, 2048, 3001])
def test_an_uncut_draw_reaches_each_token_at_the_start_of_its_share(native, vocabulary):
    tokens = sorted({0, 1023, vocabulary - 1024, vocabulary - 1})
    logits = torch.full((len(tokens), vocabulary), -math.inf)
    logits[:, tokens] = 0
    draws = [Draw(1, 0, 1, 0, i / len(tokens)) for i in range(len(tokens))]
    assert native.sample(logits, draws) == tokens


def test_ties_go_to_the_lowest_index(native):
    logits = torch.zeros(1, 64)
    logits[0, [50, 20, 33]] = 1
    for backend in (native, REFERENCE):
        assert backend.sample(logits, [Draw(0, 0, 1, 0, 0)]) == [20]
        assert backend.sample(logits, [Draw(1, 2, 1, 0, 0.999)]) == [33]
        assert [token for token, _ in backend.logprobs(logits[0], 9, 5)] == [9, 20, 33, 50, 0, 1]
        assert run(backend, lambda ops: ops.route(logits, RoutingRule(4)).choices, 1).tolist() == [
            [20, 33, 50, 0]
        ]


@pytest.mark.parametrize("count", [1, 7, 16, 17, 128, 129, 256, 257, 512, 513])
def test_few_and_many_scores_are_ranked_alike(native, count):
    levels = torch.tensor([math.nan, -math.inf, -1, -0.0, 0, 2, math.inf])
    generator = torch.Generator().manual_seed(count)
    for kinds in range(1, len(levels) + 1):
        scores = levels[torch.randint(kinds, (count,), generator=generator)]
        ranked = scores.nan_to_num(-9, 9, -9).sort(descending=True, stable=True).indices.tolist()
        for top in (1, 8, 16, 17):
            assert [token for token, _ in native.logprobs(scores, 0, top)[1:]] == ranked[:top]


def test_logprobs_agree_with_torch(native):
    logits = 5 * torch.randn(49155)
    expected = logits.double().log_softmax(-1)
    for token, logprob in native.logprobs(logits, 49154, 20):
        assert logprob == pytest.approx(expected[token].item(), abs=1e-5)


def test_logits_that_are_not_numbers_still_give_a_valid_token(native):
    logits = torch.tensor([[math.nan] * 40, [-math.inf] * 40, [math.inf] * 40])
    cuts = [(0, 1, 0), (5, 0.5, 0), (0, 0.5, 0), (0, 1, 0.5)]
    for draw in (Draw(0, 0, 1, 0, 0), *(Draw(1, *cut, 0.5) for cut in cuts)):
        assert all(0 <= token < 40 for token in native.sample(logits, [draw] * 3))


@pytest.mark.parametrize("vocabulary", [16_384, 50_003])
def test_a_lone_row_that_threads_share_gives_the_same_token(native, vocabulary):
    rng, logits = random.Random(0), 3 * torch.randn(24, vocabulary)
    logits[:, ::7] = -math.inf
    cuts = [(0, 1, 0), (0, 0.9, 0), (0, 1, 0.001), (50, 0.9, 0)]
    draws = [Draw(1, *cuts[row % len(cuts)], rng.random()) for row in range(len(logits))]
    alone = [native.sample(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert alone == native.sample(logits, draws)


@pytest.mark.parametrize(("top_p", "min_p"), [(0.9, 0), (1, 1)])
def test_threads_that_share_a_row_rank_ties_across_masked_stretches(native, top_p, min_p):
    native.set_threads(6)
    logits, tied = torch.full((1, 50_003), -math.inf), [9_000, 9_001, 30_000, 50_002]
    logits[0, tied] = 2
    draws = [Draw(1, 0, top_p, min_p, share) for share in (0.1, 0.3, 0.6, 0.9)]
    assert [native.sample(logits, [draw])[0] for draw in draws] == tied
