"""The families whose real weights are too large to test with."""

import shutil

import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import REAL_LAYERS, random_tokens
from tests.support.oracle import assert_greedy, assert_sampled_greedily, load_oracle
from tests.support.processes import peak_bytes
from tests.support.sameness import (
    SMALL_VOCABULARY,
    assert_same_after_failovers,
    assert_same_through_the_split,
    sixteen_requests,
)
from tests.support.servers import SCRIPT
from tests.support.tiny import make_tiny
from tests.support.tiny_configs import DENSE

FAMILIES = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "qwen3_moe", "mixtral"]
MTP = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'
NGRAM = "--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}'


@pytest.mark.parametrize("arch", FAMILIES)
async def test_greedy_tokens_through_the_split_equal_transformers(servers, tiny_of, arch):
    fleet, oracle = servers.start("up", tiny_of(arch)), load_oracle(tiny_of(arch))
    for length in (20, 32, 320):  # index_topk is 32
        prompt = random_tokens(length)
        (choice,) = await fleet.choices(prompt)
        assert_greedy(oracle, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert await fleet.worker("decode").metric("baton:prefill_computed_tokens_total") == 3


@pytest.mark.parametrize(
    ("arch", "drafts", "ranks"),
    [
        ("minimax_m2", NGRAM, 2),
        pytest.param("minimax_m2", NGRAM, 4, marks=pytest.mark.slow),  # It has 2 KV heads.
        *(
            pytest.param(arch, NGRAM, 2, marks=pytest.mark.slow)
            for arch in ("granite", "mistral", "qwen2", "qwen3", "kimi_k2")
        ),
        *(
            pytest.param(arch, MTP, 2, marks=pytest.mark.slow)
            for arch in ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
        ),
        *(
            pytest.param(arch, MTP, 2, marks=pytest.mark.exhaustive)
            for arch in ("qwen3_5_text", "qwen3_next")
        ),
    ],
)
async def test_a_split_with_ranks_and_drafts_gives_the_bits_of_one_process(
    servers, tiny_of, arch, drafts, ranks
):
    model, requests = tiny_of(arch, **SMALL_VOCABULARY), sixteen_requests(130, max_tokens=12)
    alone = LocalLLM(model, dtype="bfloat16").one_by_one(requests)
    layout = f"-tp {ranks}" + " -ep" * (arch not in DENSE)
    flags = "--dtype=bfloat16", "--max-num-batched-tokens=50", "--decode-args", layout, *drafts
    fleet = servers.start("up", model, *flags)
    await assert_same_through_the_split(fleet, requests, alone)
    drafted, accepted = [
        await fleet.metric(f"vllm:spec_decode_num_{kind}_tokens_total")
        for kind in ("draft", "accepted")
    ]
    assert 0 < accepted < drafted


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "arch",
    [
        *("gemma4_unified_text", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "granite", "kimi_k2"),
        *("minimax_m2", "mistral", "qwen2", "qwen3", "qwen3_5_text", "qwen3_next"),
    ],
)
async def test_an_answer_goes_on_exactly_after_a_failover(servers, tiny_of, arch):
    await assert_same_after_failovers(servers, tiny_of(arch, **SMALL_VOCABULARY))


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=[pytest.mark.slow] * (arch not in ("deepseek_v2", "qwen3_moe")))
        for arch in REAL_LAYERS
    ],
)
def test_one_layer_of_the_real_shapes(tmp_path, monkeypatch, arch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    model = make_tiny(arch, tmp_path, **REAL_LAYERS[arch])
    sizes = REAL_LAYERS[arch]
    reach = sizes.get("index_topk", 0) * (4 if "compress_ratios" in sizes else 1)
    length = (reach or sizes.get("sliding_window", 0)) + 52
    prompt = [token % 512 for token in random_tokens(length)]
    answer = LocalLLM(model).answer(prompt, greedy(4))
    assert_sampled_greedily(load_oracle(model), prompt, answer)


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("deepseek_v2", {"q_lora_rank": 96, "routed_scaling_factor": 16.0, "rope_scaling": None}),
        ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "rope_scaling": None}),
        ("qwen3_moe", {"attention_bias": True}),
        ("glm4_moe", {"use_qk_norm": False}),  # GLM-4.5-Air
        ("glm_moe_dsa", {"index_topk_pattern": "FSF"}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSS"}),
    ],
)
def test_variants_that_publishers_ship(tmp_path, arch, changes):
    model, prompt = make_tiny(arch, tmp_path, **changes), random_tokens(50)
    answer = LocalLLM(model).answer(prompt, greedy(8))
    assert_sampled_greedily(load_oracle(model), prompt, answer)


@pytest.mark.parametrize("arch", FAMILIES)
def test_a_configuration_saved_again_by_transformers_means_the_same(tiny_of, tmp_path, arch):
    copy = shutil.copytree(tiny_of(arch), tmp_path / "copy")
    load_oracle(copy).config.save_pretrained(copy)
    requests = [(random_tokens(50), greedy(8))]
    assert LocalLLM(copy).answers(requests) == LocalLLM(tiny_of(arch)).answers(requests)


@pytest.mark.slow
async def test_memory_grows_linearly_with_a_40000_token_prompt(servers, tiny_of):
    fleet = servers.start("up", tiny_of("deepseek_v32"), "--dtype", "bfloat16", program=SCRIPT)
    await fleet.complete(random_tokens(1000), max_tokens=2)
    before = [peak_bytes(worker["pid"]) for worker in fleet.workers()]
    reply = await fleet.complete(random_tokens(40_000), max_tokens=2)
    assert reply["usage"]["total_tokens"] == 40_002
    assert await fleet.metric("baton:kv_received_tokens_total") == 999 + 39_999
    grown = [peak_bytes(w["pid"]) - peak for w, peak in zip(fleet.workers(), before, strict=True)]
    # The cache is 27 MB. The scores of a single chunk against the whole prompt would be 82 MB.
    assert max(grown) < await fleet.metric("baton:kv_sent_bytes_total") + 70e6
