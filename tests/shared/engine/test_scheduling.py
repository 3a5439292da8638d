import threading

import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.servers import wait_for


def recorded_steps(llm):
    """Returns a list that gets how many tokens each step computes of each sequence."""
    steps, run = [], llm.engine.executor.run

    def record(plans):
        steps.append([each.count for each in plans[0].sequences])
        return run(plans)

    llm.engine.executor.run = record
    return steps


def rows_in_each_step(llm, requests):
    steps = recorded_steps(llm)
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


def test_a_lower_priority_is_admitted_sooner(tiny):
    llm = LocalLLM(tiny, max_num_seqs=1, scheduling_policy="priority")
    lengths, priorities = (2, 3, 4, 5, 6), [1, 0, 2**40, -1, 0]
    steps = recorded_steps(llm)
    llm.generate(list(map(random_tokens, lengths)), greedy(1), use_tqdm=False, priority=priorities)
    assert steps == [[5], [3], [6], [2], [4]]


def test_a_higher_priority_is_preempted_although_it_is_older(tiny):
    llm = LocalLLM(tiny, num_gpu_blocks_override=20)
    first_tokens, started, run = [], threading.Event(), llm.engine.executor.run

    def run_once_both_are_there(plans):
        if not started.is_set():
            started.set()
            wait_for(lambda: llm.engine.running + llm.engine.waiting == 2)
        first_tokens[:] = [each.tokens[0] for each in plans[0].sequences]
        return run(plans)

    def answer(priority):
        prompt = [priority, *random_tokens(99, priority)]
        llm.generate(prompt, greedy(200), use_tqdm=False, priority=[priority])

    llm.engine.executor.run = run_once_both_are_there
    (older := threading.Thread(target=answer, args=[1])).start()
    started.wait()
    answer(0)
    older.join()
    assert first_tokens == [1]  # The older request had the last step to itself.
    assert llm.metric("vllm:num_preemptions_total") == 1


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


def test_drafts_that_fill_a_step_keep_no_prompt_waiting(tiny):
    sent, arrived = [], threading.Event()

    class Repeating:
        depth = 16

        def draft(self, plan, accepted, hidden):
            sent.append([each.count + len(each.drafts) for each in plan.sequences])
            if len(sent) == 2:
                arrived.set()
                wait_for(lambda: llm.engine.waiting)
            return [list(new[-1:]) * self.depth for new in accepted]

    llm = LocalLLM.with_drafter(lambda _: Repeating(), tiny, max_num_batched_tokens=16)
    params = greedy(100, logit_bias={5: 100})
    stream = threading.Thread(target=lambda: llm.generate([3, 4], params, use_tqdm=False))
    stream.start()
    assert arrived.wait(60)
    llm.generate(random_tokens(4), greedy(1), use_tqdm=False)
    stream.join()
    assert sent[:4] == [[2], [16], [12, 4], [16]]
