"""The forward pass against transformers."""

import copy

import pytest
import torch

from baton.shared.ops.encodings.rounded import FittedInt4
from tests.support.engines import LocalLLM, greedy
from tests.support.kernels import KERNELS
from tests.support.models import GRANITE, LONG_TEXT, PRECISIONS, SMOL, random_tokens
from tests.support.oracle import assert_sampled_greedily, divergences, load_oracle
from tests.support.sameness import SMALL_VOCABULARY
from tests.support.tiny import make_tiny
from tests.support.tiny_configs import CONFIGS, DENSE

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "Question: What is 17 times 23?\nAnswer:",
    "Übersetze ins Englische: Der Zug fährt um acht Uhr ab.",
    "请用一句话介绍长城。",
    "A",
    LONG_TEXT[:10_000],
]
# The quick set leaves out the families that only combine the others' layers.
_COMBINED = "glm4_moe_lite", "kimi_k2", "mistral", "qwen2", "qwen3", "qwen3_5_text", "qwen3_next"
_COMBINED += ("gemma4_unified_text",)
FAMILIES = [pytest.param(arch, marks=[pytest.mark.slow] * (arch in _COMBINED)) for arch in CONFIGS]
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


@pytest.fixture(
    scope="module", params=[pytest.param(m, marks=pytest.mark.slow) for m in (SMOL, GRANITE)]
)
def real(request):
    return request.param, load_oracle(request.param)


def test_greedy_tokens_of_real_models_equal_transformers(real):
    model, oracle = real
    llm = LocalLLM(model, dtype="float32")
    prompts = [llm.tokenizer.encode(text) for text in PROMPTS]
    assert len(prompts[-1]) > 2000
    params = greedy(64)
    answers = llm.answers([(prompt, params) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 64
        assert_sampled_greedily(oracle, prompt, answer)


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.01), ("w8a8", 0.05), ("w4a8", 0.2)])
def test_lower_precisions_stay_close_on_real_models(real, precision, limit):
    model, oracle = real
    llm = LocalLLM(model, **PRECISIONS[precision])
    assert divergences(llm, oracle, llm.tokenizer.encode(LONG_TEXT[:1000])).mean() < limit


def back_end(name):
    return {"device": "cuda"} if name == "cuda" else {"kernels": name}


@pytest.mark.parametrize("kernels", [*KERNELS, "torch", CUDA])
@pytest.mark.parametrize("arch", FAMILIES)
def test_every_family_on_every_back_end(tiny_of, arch, kernels):
    model = tiny_of(arch, **SMALL_VOCABULARY)
    oracle = load_oracle(model)
    prompts = [random_tokens(length, end=2000) for length in (1, 20, 32, 320)]
    settings = back_end(kernels) | {"max_num_batched_tokens": 100, "num_gpu_blocks_override": 100}
    params = greedy(12)
    answers = LocalLLM(model, **settings).answers([(prompt, params) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_sampled_greedily(oracle, prompt, answer)
    smooth = tiny_of(arch, smooth=True, **SMALL_VOCABULARY)
    for precision in ("bf16", "w8a8"):
        llm = LocalLLM(smooth, **settings, **PRECISIONS[precision])
        assert divergences(llm, load_oracle(smooth), prompts[2]).mean() < 0.01


@pytest.mark.parametrize("arch", FAMILIES)
def test_w4a8_rounds_the_routed_experts_or_else_the_mlps(tiny_of, arch):
    model = tiny_of(arch, smooth=True, **SMALL_VOCABULARY)
    codes, prompt = FittedInt4(), random_tokens(32, end=2000)
    llm, oracle = LocalLLM(model, **PRECISIONS["w4a8"]), copy.deepcopy(load_oracle(model))
    before = divergences(llm, oracle, prompt).mean()
    for name, weight in oracle.named_parameters():
        is_bulk = (".mlp." if arch in DENSE else ".experts.") in name and weight.ndim > 1
        rows = weight.data.mT if arch == "gpt_oss" and is_bulk else weight.data
        if is_bulk and "bias" not in name and rows.shape[-1] % 32 == 0:
            rows[:] = codes.decode(codes.encode(rows.flatten(0, -2).contiguous())).view(rows.shape)
    assert divergences(llm, oracle, prompt).mean() < min(0.01, before)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
        {"head_dim": 32, "vocab_size": CONFIGS["llama"]["vocab_size"] + 3},
    ],
)
def test_variants_of_the_configuration(tmp_path, changes):
    model, prompt = make_tiny("llama", tmp_path, **changes), random_tokens(200)
    answer = LocalLLM(model).answer(prompt, greedy(8))
    assert_sampled_greedily(load_oracle(model), prompt, answer)
