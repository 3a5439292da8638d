import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens


def rows_in_each_step(llm, requests):
    """Runs the requests, and returns how many tokens each step computed of each sequence."""
    steps, run = [], llm.engine.executor.run

    def record(plans):
        steps.append([each.count for each in plans[0].sequences])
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


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("granitemoe", {"block_size": 12, "enable_prefix_caching": False}),
        pytest.param("deepseek_v32", MTP, marks=pytest.mark.slow),
        pytest.param("granitemoe", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_sample_that_shares_its_prompt_has_the_bits_of_the_first(tiny_of, arch, options):
    prompts = [random_tokens(length) for length in (1, 2, 12, 13, 17, 64, 65, 100)]
    with LocalLLM(tiny_of(arch), **options) as llm:
        for output in llm.generate(prompts, greedy(8, logprobs=2, n=3), use_tqdm=False):
            first, *others = ((each.token_ids, each.logprobs) for each in output.outputs)
            assert others == [first, first]
        computed = llm.metric("baton:prefill_computed_tokens_total")
        assert computed == sum(len(prompt) + 2 for prompt in prompts)
