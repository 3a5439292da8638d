"""The families whose real weights are too large to test with."""

import shutil

import pytest

from tests.support.engines import LocalLLM, greedy
from tests.support.models import REAL_LAYERS, random_tokens
from tests.support.oracle import assert_greedy, assert_sampled_greedily, load_oracle
from tests.support.processes import peak_bytes
from tests.support.servers import SCRIPT
from tests.support.tiny import make_tiny

FAMILIES = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "qwen3_moe", "mixtral"]


@pytest.mark.parametrize("arch", FAMILIES)
async def test_greedy_tokens_through_the_split_equal_transformers(servers, tiny_of, arch):
    fleet, oracle = servers.start("up", tiny_of(arch)), load_oracle(tiny_of(arch))
    for length in (20, 32, 320):  # index_topk is 32
        prompt = random_tokens(length)
        (choice,) = await fleet.choices(prompt)
        assert_greedy(oracle, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert await fleet.worker("decode").metric("baton:prefill_computed_tokens_total") == 3


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=[pytest.mark.slow] * (arch in ("deepseek_v32", "mixtral")))
        for arch in REAL_LAYERS
    ],
)
def test_one_layer_of_the_real_shapes(tmp_path, monkeypatch, arch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    model = make_tiny(arch, tmp_path, **REAL_LAYERS[arch])
    prompt = [token % 512 for token in random_tokens(2100 if arch == "deepseek_v32" else 40)]
    answer = LocalLLM(model).answer(prompt, greedy(4))
    assert_sampled_greedily(load_oracle(model), prompt, answer)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
        ("deepseek_v2", {"q_lora_rank": 96, "routed_scaling_factor": 16.0, "rope_scaling": None}),
        ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "rope_scaling": None}),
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
