import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens


def rows_in_each_step(llm, requests):
    """Runs the requests, and returns how many tokens each step computed of each sequence."""
    steps, run = [], llm.engine.executor.run

    def record(plans):
        steps.append([each.count for each in plans[0].spans])
        return run(plans)

    llm.engine.executor.run = record
    llm.answers(requests)
    return steps


def test_a_stream_gets_a_token_with_every_chunk_of_a_long_prompt(tiny):
    llm = LocalLLM(tiny, max_num_batched_tokens=32)
    requests = [(random_tokens(4), greedy(100)), (random_tokens(500), greedy(1))]
    assert rows_in_each_step(llm, requests)[:10] == [[4, 28]] + [[1, 31]] * 9


@pytest.mark.parametrize(
    "limit", [{"max_prefill_batch": 2}, {"max_num_seqs": 2}, {"max_num_batched_tokens": 20}]
)
def test_a_step_takes_no_more_than_its_limits(tiny, limit):
    requests = [(random_tokens(10, seed), greedy(5)) for seed in range(4)]
    assert rows_in_each_step(LocalLLM(tiny, **limit), requests)[0] == [10, 10]
