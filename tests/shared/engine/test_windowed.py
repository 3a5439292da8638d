"""Models with windowed layers keep their bits, and hold and send only their windows."""

import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import PRECISIONS, random_tokens
from tests.support.sameness import (
    SMALL_VOCABULARY,
    assert_same_after_failovers,
    assert_same_in_one_process,
    assert_same_through_the_split,
    sixteen_requests,
)

COMPUTED, SENT = "baton:prefill_computed_tokens_total", "baton:kv_sent_bytes_total"
REQUESTS = sixteen_requests(longest=150, max_tokens=20)  # The windows have 32 tokens.
MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def model_of(tiny_of):
    """All of this Mistral's layers are windowed."""
    windows = {"mistral": {"sliding_window": 32}}
    return lambda arch: tiny_of(arch, **SMALL_VOCABULARY, **windows.get(arch, {}))


@pytest.mark.parametrize(
    ("arch", "precision", "drafts"),
    [
        ("gpt_oss", "w4a8", NGRAM),
        ("deepseek_v4", "bf16", MTP),
        slow("gemma4_text", "w8a8", NGRAM),
        slow("mistral", "fp32", NGRAM),
    ],
)
def test_the_same_bits_in_any_batch_with_and_without_drafts(model_of, arch, precision, drafts):
    model, settings = model_of(arch), PRECISIONS[precision]
    alone = LocalLLM(model, **settings, enable_prefix_caching=False).one_by_one(REQUESTS)
    assert (
        assert_same_in_one_process(model, REQUESTS, speculative_config=drafts, **settings) == alone
    )


@pytest.mark.parametrize(
    ("arch", "prefill", "decode"),
    [
        ("deepseek_v4", "--block-size 48 --max-num-batched-tokens 50", "-tp 2 -ep"),
        slow("gpt_oss", "--block-size 5 --max-num-batched-tokens 50", "-tp 2 -ep"),
        slow("gemma4_text", "-tp 2 -ep", "-dp 2 -ep --block-size 64"),
    ],
)
async def test_the_window_is_handed_off_between_unlike_layouts(
    servers, model_of, arch, prefill, decode
):
    model, method = model_of(arch), "mtp" if arch == "deepseek_v4" else "ngram"
    flags = "--prefill-args", prefill, "--decode-args", decode
    fleet = servers.start("up", model, f"--speculative-config.method={method}", *flags)
    alone = LocalLLM(model, enable_prefix_caching=False).one_by_one(REQUESTS)
    await assert_same_through_the_split(fleet, REQUESTS, alone)
    # Several samples share the window, and the prompt's logprobs come from both workers.
    prompt, fields = random_tokens(90, end=2000), {"n": 3, "temperature": 1, "seed": 1}
    fields |= {"prompt_logprobs": 1, "max_tokens": 5}
    split = await fleet.choices(prompt, **fields)
    assert split == await fleet.worker("decode").choices(prompt, cache_salt="anew", **fields)
    await fleet.until_empty()


async def test_what_is_sent_does_not_grow_with_the_prompt(servers, model_of):
    fleet, sent = servers.start("up", model_of("mistral")), []
    for length in (320, 3200):
        before = await fleet.metric(SENT)
        await fleet.choices(random_tokens(length, end=2000), max_tokens=1)
        sent.append(await fleet.metric(SENT) - before)
    assert sent[0] == sent[1] > 0


def test_memory_does_not_grow_with_the_context(model_of):
    llm = LocalLLM(model_of("gpt_oss"), enable_prefix_caching=False, max_num_batched_tokens=64)
    windows, peaks = llm.engine.schedulers[0].pool.states, []
    for length in (320, 3200):
        llm.answer(random_tokens(length, end=2000), greedy(length // 10))
        peaks.append(windows._touched)
    assert peaks[0] == peaks[1] < 10


@pytest.mark.parametrize("arch", ["gpt_oss", slow("gemma4_text"), slow("deepseek_v4")])
async def test_an_answer_goes_on_exactly_after_a_failover(servers, model_of, arch):
    await assert_same_after_failovers(servers, model_of(arch))


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_turn_computes_little_more_than_its_new_tokens(model_of, drops_reasoning):
    llm, history, last = LocalLLM(model := model_of("gpt_oss")), [], []
    for turn in range(10):
        prompt = history + random_tokens(30, turn, end=2000) + [7, 8, 9, 5, 6]
        before, params = llm.metric(COMPUTED), greedy(100 if turn in (0, 8) else 10)
        answer = llm.answer(prompt, params)
        shared = next((n for n, token in enumerate(last) if token != prompt[n]), len(last))
        assert llm.metric(COMPUTED) - before - (len(prompt) - shared) <= 16
        last = prompt + [each.token for each in answer]
        history = prompt[:-2] + last[-5:] if drops_reasoning else last
    assert answer == LocalLLM(model, enable_prefix_caching=False).answer(prompt, params)


def test_a_block_must_hold_whole_compressed_keys(model_of):
    with pytest.raises(ValueError, match="--block-size 24 is no multiple of 16"):
        LocalLLM(model_of("deepseek_v4"), block_size=24)
