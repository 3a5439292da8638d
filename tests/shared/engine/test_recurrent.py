"""Models with recurrent layers keep their bits, and go on from the states that they have saved."""

import pytest

from baton.shared.kv.pool import checkpoint_of
from tests.support.engines import LocalLLM, greedy
from tests.support.models import PRECISIONS, random_tokens
from tests.support.sameness import (
    SMALL_VOCABULARY,
    assert_same_after_failovers,
    assert_same_in_one_process,
    assert_same_through_the_split,
    sixteen_requests,
)

COMPUTED = "baton:prefill_computed_tokens_total"
REQUESTS = sixteen_requests(longest=130, max_tokens=12)
MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
OPENING, REASONING = [7, 8, 9], [5, 6]  # The template writes both, but drops the second later.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def model(tiny_of):
    return tiny_of("qwen3_5_moe_text", **SMALL_VOCABULARY)


@pytest.fixture(scope="module")
def uncached(model):
    with LocalLLM(model, enable_prefix_caching=False) as llm:
        yield llm


@pytest.mark.parametrize(
    ("arch", "precision", "drafts"),
    [
        ("qwen3_5_moe_text", "w4a8", MTP),
        slow("qwen3_5_text", "bf16", MTP),
        slow("qwen3_next", "w8a8", NGRAM),
        slow("qwen3_next", "fp32", MTP),
    ],
)
def test_the_same_bits_in_any_batch_with_and_without_drafts(tiny_of, arch, precision, drafts):
    model, settings = tiny_of(arch, **SMALL_VOCABULARY), PRECISIONS[precision]
    alone = assert_same_in_one_process(model, REQUESTS, **settings)
    assert (
        assert_same_in_one_process(model, REQUESTS, speculative_config=drafts, **settings) == alone
    )


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ("--block-size 5 --max-num-batched-tokens 50", "-tp 2 -ep"),
        slow("-tp 4", "-dp 2 -ep --block-size 64"),
    ],
)
async def test_the_state_is_handed_off_between_unlike_layouts(
    servers, model, uncached, prefill, decode
):
    flags = "--speculative-config.method=mtp", "--prefill-args", prefill, "--decode-args", decode
    fleet = servers.start("up", model, *flags)
    await assert_same_through_the_split(fleet, REQUESTS, uncached.one_by_one(REQUESTS))
    assert await fleet.metric("baton:kv_received_tokens_total") == checkpoint_of(130)
    # Several samples share the state, and the prompt's logprobs come from both workers.
    prompt, fields = random_tokens(90, end=2000), {"n": 3, "temperature": 1, "seed": 1}
    fields |= {"prompt_logprobs": 1, "max_tokens": 5}
    split = await fleet.choices(prompt, **fields)
    assert split == await fleet.worker("decode").choices(prompt, cache_salt="anew", **fields)
    assert await fleet.metric("baton:kv_received_tokens_total") == 112 + 80
    await fleet.until_empty()


async def test_an_answer_goes_on_exactly_after_a_failover(servers, model):
    await assert_same_after_failovers(servers, model, max_tokens=300)


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize("drafts", [None, slow(MTP)])
def test_a_turn_computes_little_more_than_its_new_tokens(model, uncached, drops_reasoning, drafts):
    llm, history, last = LocalLLM(model, speculative_config=drafts), [], []
    for turn in range(10):
        prompt = history + random_tokens(30, turn, end=2000) + OPENING + REASONING
        before, params = llm.metric(COMPUTED), greedy(300 if turn in (0, 8) else 10)
        answer = llm.answer(prompt, params)
        shared = next((n for n, token in enumerate(last) if token != prompt[n]), len(last))
        repeated = llm.metric(COMPUTED) - before - (len(prompt) - shared)
        assert repeated <= (24 if drops_reasoning else 152)
        last = prompt + [each.token for each in answer]
        history = prompt[: -len(REASONING)] + last[-5:] if drops_reasoning else last
    assert answer == uncached.answer(prompt, params)


@pytest.mark.slow
async def test_a_short_turn_stays_with_the_worker_that_wrote_the_last_answer(servers, model):
    fleet = servers.start("up", model, "--split-threshold", 128)
    prompt = random_tokens(200, end=2000)
    (answer,) = await fleet.choices(prompt, max_tokens=430)  # It ends 118 tokens after a state.
    before = await fleet.metric(COMPUTED)
    await fleet.choices(prompt + answer["token_ids"] + random_tokens(30, end=2000), max_tokens=1)
    assert await fleet.metric(COMPUTED) - before == 118 + 30


def test_a_shared_beginning_is_saved_where_two_prompts_part(model, uncached):
    llm, system = LocalLLM(model), random_tokens(160, end=2000)
    for user, expected in enumerate([260, 260, 100]):
        prompt, before = system + random_tokens(100, user, end=2000), llm.metric(COMPUTED)
        assert llm.answer(prompt, greedy(3)) == uncached.answer(prompt, greedy(3))
        assert llm.metric(COMPUTED) - before == expected
