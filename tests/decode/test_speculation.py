"""Speculation changes speed and nothing else."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from transformers.modeling_layers import MtpModel

from baton.decode.adaptive import FIRST_COST, AdaptiveDrafter
from baton.decode.mtp import MtpDrafter
from baton.decode.ngram import NgramDrafter
from tests.support.engines import LocalLLM, greedy
from tests.support.models import SMOL, random_tokens
from tests.support.oracle import load_oracle

GREEDY = greedy(25, logprobs=2)
SAMPLED = replace(GREEDY, temperature=1, seed=5, frequency_penalty=0.5)
COUNTERS = [
    f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")
]


@dataclass
class Injected:
    """Drafts the true continuation, spoilt as `shape` says: () -> (length, how many are right)."""

    truths: dict
    shape: object
    depth: int = 4

    def draft(self, plan, accepted, hidden):
        drafts = []
        for scheduled, new in zip(plan.sequences, accepted, strict=True):
            truth = self.truths[tuple(scheduled.tokens[: scheduled.prompt_length])]
            length, right = self.shape() if new else (0, 0)
            ahead = truth[len(scheduled.tokens) + len(new) - scheduled.prompt_length :][:length]
            drafts.append([token ^ (at == right) for at, token in enumerate(ahead)])
        return drafts


def with_drafts(model, requests, shape, **settings):
    """An engine that drafts by `shape`, and the answers without any speculation."""
    plain = LocalLLM(model).answers(requests)
    pairs = zip(requests, plain, strict=True)
    truths = {tuple(prompt): [each.token for each in answer] for (prompt, _), answer in pairs}
    return LocalLLM.with_drafter(lambda _: Injected(truths, shape), model, **settings), plain


class Priced(AdaptiveDrafter):
    """By its clock, a step takes 1, and each draft token `cost` more."""

    def __init__(self, cost):
        self.cost, self.now = cost, 0
        super().__init__(lambda: self.now)

    def draft(self, plan, accepted, hidden):
        self.now += 1 + self.cost * (len(plan.batch.tokens) - len(plan.sequences))
        return super().draft(plan, accepted, hidden)


@pytest.mark.parametrize(
    ("choices", "cost", "drafted"),
    [([5], 0.3, range(200, 300)), ([5], 1.5, range(60)), ([5, 6, 7], 0.5, range(15))],
    ids=["cheap and right", "dear", "mostly wrong"],
)
def test_by_default_it_drafts_only_what_pays(tiny_of, choices, cost, drafted):
    model, bias = tiny_of("llama", vocab_size=2051), dict.fromkeys(choices, 100)
    request = [3, 4], greedy(300, logit_bias=bias, temperature=9, top_k=len(choices), seed=1)
    llm = LocalLLM.with_drafter(lambda _: Priced(cost), model)
    plain, default = LocalLLM(model), LocalLLM(model, speculative_config=None)
    assert llm.answer(*request) == plain.answer(*request) == default.answer(*request)
    assert llm.metric(COUNTERS[1]) in drafted and plain.metric(COUNTERS[1]) == 0
    assert default.metric(COUNTERS[2]) > 0 or len(choices) > 1


def test_a_request_that_repeats_itself_does_not_make_the_next_one_draft_more(tiny_of):
    model, bias = tiny_of("llama", vocab_size=2051), dict.fromkeys([5, 6, 7], 100)
    varied = [3, 4], greedy(300, logit_bias=bias, temperature=9, top_k=3, seed=1)
    fresh, used = (LocalLLM.with_drafter(lambda _: Priced(FIRST_COST), model) for _ in range(2))
    used.answer([3, 4], greedy(300, logit_bias={5: 100}))
    earlier = used.metric(COUNTERS[1])
    assert used.answer(*varied) == fresh.answer(*varied)
    assert earlier > 200 and used.metric(COUNTERS[1]) - earlier == fresh.metric(COUNTERS[1])


def test_it_learns_that_drafts_are_dear_although_every_step_would_have_some(tiny_of):
    model, params = tiny_of("llama", vocab_size=2051), greedy(300, logit_bias={5: 100})
    llm = LocalLLM.with_drafter(lambda _: Priced(1.5), model)
    llm.answers([([5] * 40, params)] * 16)
    assert 0 < llm.metric(COUNTERS[1]) < 16 * 160


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("right", "counts"), [(3, [6, 18, 18]), (1, [12, 34, 12]), (0, [23, 66, 0])]
)
def test_drafts_are_accepted_as_far_as_they_are_right(tiny_of, params, right, counts):
    requests = [(random_tokens(50), params)]
    llm, plain = with_drafts(tiny_of("deepseek_v32"), requests, lambda: (3, right))
    assert llm.answers(requests) == plain
    assert list(map(llm.metric, COUNTERS)) == counts


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 9}, {"block_size": 4, "num_gpu_blocks_override": 40}],
)
def test_ragged_drafts_change_no_bit_even_in_a_full_step_or_pool(tiny_of, settings):
    rng = random.Random(0)
    requests = [(random_tokens(40 + i), (GREEDY, SAMPLED)[i % 2]) for i in range(6)]

    def shape():
        return rng.randint(0, 4), rng.randint(0, 4)

    llm, plain = with_drafts(tiny_of("deepseek_v32"), requests, shape, **settings)
    assert llm.answers(requests) == plain
    assert llm.answers(requests) == plain  # now from blocks that drafts have written to
    assert 0 < llm.metric(COUNTERS[2]) < llm.metric(COUNTERS[1])
    assert bool(llm.metric("vllm:num_preemptions_total")) == ("num_gpu_blocks_override" in settings)


def test_an_accepted_draft_is_cut_at_a_stop_the_limit_or_the_end_of_the_context(tiny):
    prompt = random_tokens(20)
    llm, (plain,) = with_drafts(
        tiny, [(prompt, GREEDY)], lambda: (4, 4), block_size=4, num_gpu_blocks_override=7
    )
    for length, params in [
        (3, replace(GREEDY, max_tokens=8, stop_token_ids=[plain[2].token])),
        (4, replace(GREEDY, max_tokens=8, stop=llm.tokenizer.decode([plain[3].token]))),
        (3, replace(GREEDY, max_tokens=3)),
        (8, replace(GREEDY, max_tokens=8)),  # This fills the pool to its last slot.
    ]:
        assert llm.answers([(prompt, params)]) == [plain[:length]]


def load_mtp_oracle(model):
    oracle = load_oracle(model)
    oracle._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\..*"]
    if oracle.config.model_type == "deepseek_v32":
        oracle.config.num_mtp_layers = 1
        oracle.config.mtp_layer_types = ["indexed_attention"]
        oracle.config.mtp_mlp_layer_types = ["sparse"]
    return oracle, MtpModel.from_pretrained(oracle)


@torch.inference_mode()
def expected_draft_logits(oracle, mtp, tokens, depth):
    hidden, following = oracle.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
    for _ in range(depth):
        positions = torch.arange(1, len(following) + 1)[None]
        state = mtp.forward_layer(0, hidden, positions, None, torch.tensor([following]))[:, -1:]
        yield (logits := oracle.lm_head(state)[0, 0])
        hidden, following = torch.cat((hidden, state), 1), [*following, int(logits.argmax())]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("arch", ["deepseek_v3", "deepseek_v32"])
def test_draft_logits_equal_transformers_after_chunks_cache_hits_and_rejections(
    tiny_of, arch, kernels
):
    seen = []

    def recording(programs):
        def record(batch):
            seen.append(programs.head(batch).clone())
            return seen[-1]

        return MtpDrafter(2, programs.backend, programs.layer, record)

    settings = {"max_num_batched_tokens": 23, "block_size": 16, "kernels": kernels}
    llm = LocalLLM.with_drafter(
        recording, tiny_of(arch), speculative_config={"method": "mtp"}, **settings
    )
    oracle, mtp = load_mtp_oracle(tiny_of(arch))
    shared = random_tokens(64)  # The draft layer's fourth block depends on the token after it.
    for prompt in (shared + random_tokens(2, "a"), shared + random_tokens(2, "b")):
        seen.clear()
        (answer,) = llm.answers([(prompt, replace(GREEDY, max_tokens=8))])
        tokens = prompt + [each.token for each in answer]
        for step in range(4):
            expected = expected_draft_logits(oracle, mtp, tokens[: len(prompt) + 1 + step], 2)
            got = torch.cat(seen[2 * step : 2 * step + 2])
            torch.testing.assert_close(got, torch.stack(list(expected)), atol=1e-3, rtol=0)
    assert llm.metric("vllm:prefix_cache_hits_total") == 48


async def test_mtp_drafts_alike_through_the_split(servers, tiny_of):
    """At this temperature a random layer is right about every other time, and any change to its
    cache changes when."""
    model, prompt = tiny_of("deepseek_v32"), random_tokens(200)
    flags = "--speculative-config.method=mtp", "--speculative-config.num_speculative_tokens=3"
    fleet, colocated = servers.start("up", model, *flags), servers.start("serve", model, *flags)
    ask = {"temperature": 500, "seed": 1, "max_tokens": 300}
    expected = await servers.start("serve", model).choices(prompt, **ask)
    assert await fleet.choices(prompt, **ask) == await colocated.choices(prompt, **ask) == expected
    counts = [await colocated.metric(name) for name in COUNTERS]
    assert [await fleet.metric(name) for name in COUNTERS] == counts
    assert 0 < counts[2] < counts[1]
    assert await fleet.metric("baton:kv_received_tokens_total") == 199


def test_mtp_is_refused_for_a_model_without_the_layer(tiny):
    with pytest.raises(ValueError, match="no MTP layer"):
        LocalLLM(tiny, speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4], [5, 6, 7]),
        ([1, 2, 3, 4, 5, 9, 1, 2], [3]),  # A short match drafts little.
        ([1, 2, 3, 1, 2, 4, 9, 1, 2], [4]),  # the latest occurrence
        ([7, 7, 7, 7, 7], [7, 7, 7]),
        ([1, 2, 3, 2], []),
        ([256, 512, 0, 9, 1, 2], []),  # The bytes of (1, 2) occur, but across tokens.
        ([5], []),
    ],
)
def test_lookup_drafts_what_followed_last_time(tokens, draft):
    assert NgramDrafter(depth=3, shortest=2, longest=4).lookup(tokens) == draft


async def test_lookup_is_accepted_when_a_real_model_copies(servers):
    prompt = "The quick brown fox jumps over the lazy dog near the old stone bridge. " * 3
    fleet = servers.start(
        "up", SMOL, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": "4"}'
    )
    assert await fleet.choices(prompt, max_tokens=40) == await servers.start("serve", SMOL).choices(
        prompt, max_tokens=40
    )
    assert await fleet.metric(COUNTERS[2]) > 20
