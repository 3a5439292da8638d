"""GGUF files of the families with windows."""

import numpy as np
import pytest

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from tests.support.engines import LocalLLM, greedy
from tests.support.gguf_files import VOCABULARY, TinyModel
from tests.support.gguf_windowed import ARCHITECTURES
from tests.support.models import random_tokens
from tests.support.oracle import assert_sampled_greedily, divergences, load_oracle
from tests.support.packed import load

PROMPT = random_tokens(140, end=VOCABULARY)  # V4 compresses 128 tokens into one key.
NO_EXPERTS = dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size"))
SMALL_GEMMA = NO_EXPERTS | {"enable_moe_block": False, "attention_k_eq_v": False}
SMALL_GEMMA |= {"num_global_key_value_heads": None}


def assert_answers_like_its_checkpoint(model, folder):
    with LocalLLM(str(model.write(folder / "a.gguf")), max_model_len=256) as llm:
        answer = llm.answer(PROMPT, greedy(4))
    assert_sampled_greedily(load_oracle(model.write_checkpoint(folder / "source")), PROMPT, answer)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_file_answers_like_its_checkpoint(tmp_path, arch):
    assert_answers_like_its_checkpoint(TinyModel.of(arch), tmp_path)


def test_a_small_gemma_may_be_fused_and_have_weights_for_caches_that_it_shares(tmp_path):
    model = TinyModel.of("gemma4_text", **SMALL_GEMMA)
    for layer in (0, 1):
        for name in ("k", "v", "k_norm"):
            earlier = model.tensors[f"blk.{layer}.attn_{name}.weight"]
            model.tensors[f"blk.{layer + 2}.attn_{name}.weight"] = earlier + 1
    for layer in (1, 2):
        parts = [model.tensors.pop(f"blk.{layer}.attn_{x}.weight") for x in "qkv"]
        model.tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)
    assert_answers_like_its_checkpoint(model, tmp_path)


@pytest.mark.parametrize(
    ("arch", "changes", "in_q8"),
    [
        ("gpt_oss", {"num_local_experts": 4}, ""),
        # Its norms amplify the rounding of its attention's and MLPs' activations.
        pytest.param("gemma4_text", {"num_experts": 4}, "token_embd", marks=pytest.mark.slow),
        pytest.param("deepseek_v4", {"n_routed_experts": 4}, "", marks=pytest.mark.slow),
    ],
)
def test_experts_in_mxfp4_stay_so_and_are_close_to_their_weights(tmp_path, arch, changes, in_q8):
    """Only the activations are rounded. Every token uses all four experts."""
    model = TinyModel.of(arch, **changes)
    model.quantize(
        lambda name, _: "MXFP4" if "_exps" in name else "Q8_0" if in_q8 in name else "F32"
    )
    file = model.write(tmp_path / "a.gguf")
    oracle = load_oracle(model.write_checkpoint(tmp_path / "source"))
    with LocalLLM(str(file), max_model_len=256) as llm:
        assert divergences(llm, oracle, PROMPT[:35]).mean() < 3e-3
    assert {each.down.format.encoding.bits for each in load(file).decoder.experts} == {4}


def test_suppressed_tokens_are_generated_only_if_the_request_biases_them(tmp_path):
    model = TinyModel.of("gemma4_text", **SMALL_GEMMA)
    model.metadata["tokenizer.ggml.suppress_tokens"] = list(range(2, VOCABULARY))
    with LocalLLM(str(model.write(tmp_path / "a.gguf")), max_model_len=256) as llm:
        assert {each.token for each in llm.answer(PROMPT, greedy(4))} <= {0, 1}
        assert llm.answer(PROMPT, greedy(1, logit_bias={7: 100}))[0].token == 7


def test_a_window_that_llama_cpp_does_not_apply_is_passed_over(tmp_path, caplog):
    model = TinyModel.of("llama")
    model.metadata["llama.attention.sliding_window"] = 16
    assert_answers_like_its_checkpoint(model, tmp_path)
    assert "states a window of 16 tokens, but llama has none" in caplog.text


@pytest.mark.parametrize(
    ("arch", "key", "value", "cause"),
    [
        ("gpt_oss", "rope.freq_base_swa", 1e4, "freq_base_swa = 10000.0 is not supported"),
        ("gemma4_text", "attention.head_count_kv", [4, 1], "for each of the 4 layers"),
        ("gemma4_text", "feed_forward_length", [96, 192] * 2, "feed_forward_length = "),
        ("gemma4_text", "attention.sliding_window_pattern", [True] * 4, "the last layer"),
        ("gemma4_text", "rope_freqs.weight", np.full(32, 2, "f4"), "the first are 1"),
        ("deepseek_v4", "attention.compress_ratios", [0, 4, 16], "only 0, 4 and 128"),
        ("deepseek_v4", "swiglu_clamp_shexp", [2.0] * 3, "must be the same"),
        ("deepseek_v4", "blk.0.attn_kv.weight", np.ones((128, 128), "i4"), "unsupported type I32"),
    ],
)
def test_what_baton_would_not_apply_is_refused(tmp_path, arch, key, value, cause):
    model = TinyModel.of(arch)
    if isinstance(value, np.ndarray):
        model.tensors[key] = value
    else:
        model.metadata[f"{ARCHITECTURES[arch]}.{key}"] = value
    with pytest.raises(SetupError, match=cause):
        ModelPlan(ModelOptions(str(model.write(tmp_path / "a.gguf"))))
