"""Models in GGUF files, against transformers on the checkpoints that they were made from."""

import itertools
import math

import gguf
import numpy as np
import pytest

from baton.shared.models.loader import ModelPlan
from baton.shared.models.packed_cache import cached_files
from baton.shared.options import ModelOptions
from tests.support.engines import LocalLLM, greedy
from tests.support.gguf_files import ARCHITECTURES, VOCABULARY, TinyModel, Type
from tests.support.models import random_tokens
from tests.support.oracle import assert_sampled_greedily, divergences, load_oracle
from tests.support.packed import load
from tests.support.sameness import assert_same_through_the_split, sixteen_requests

PROMPT = random_tokens(70, end=VOCABULARY)
WIDE = {"hidden_size": 256, "intermediate_size": 256}
FEW_EXPERTS = {
    "granitemoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256},
    "qwen3_5_moe_text": {"num_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "kv_lora_rank": 256},
}
MIXTURE = ["Q4_K", "Q6_K", "IQ4_XS", "Q5_0", "Q5_K", "Q8_0", "MXFP4", "Q4_1", "F16", "IQ4_NL"]
MIXTURE += ["Q4_0", "BF16", "Q5_1", "NVFP4"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mixed(types=MIXTURE):
    """Returns a chooser that gives each matrix the next type whose blocks fit its width."""
    turns = itertools.cycle(types)
    return lambda _, width: next(t for t in turns if width % gguf.GGML_QUANT_SIZES[Type[t]][0] == 0)


def assert_answers_like(checkpoint, file, **settings):
    llm = LocalLLM(str(file), **settings)
    assert_sampled_greedily(load_oracle(checkpoint), PROMPT, llm.answer(PROMPT, greedy(4)))
    return llm


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("deepseek_v2", {"split_mla": False}),
        ("qwen3_moe", {}),
        *(slow(arch, {}) for arch in ARCHITECTURES if arch != "qwen3_moe"),
        slow("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "head_dim": 32}),
        slow("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    ],
)
def test_a_file_answers_like_its_checkpoint(tmp_path, arch, changes):
    model = TinyModel.of(arch, **changes)
    assert_answers_like(
        model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")
    )


def test_llama_3s_scaling_comes_from_its_tensor(tmp_path):
    factor, low, high, original = 8.0, 1.0, 4.0, 64
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": low}
    scaling |= {"high_freq_factor": high, "original_max_position_embeddings": original}
    model = TinyModel.of("llama", rope_scaling=scaling)
    turns = original * 10000 ** (-np.arange(0, 16, 2) / 16) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    model.tensors["rope_freqs.weight"] = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
    assert_answers_like(
        model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")
    )


def test_fused_matrices_and_single_experts_are_read(tmp_path):
    model = TinyModel.of("mixtral")

    def fuse(name, *parts):
        matrices = [model.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        model.tensors[f"blk.0.{name}.weight"] = np.concatenate(matrices, -2)

    fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    for number, matrix in enumerate(model.tensors.pop("blk.1.ffn_down_exps.weight")):
        model.tensors[f"blk.1.ffn_down.{number}.weight"] = matrix
    assert_answers_like(
        model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")
    )


def test_a_recurrent_layers_fused_projections_are_read(tmp_path):
    model = TinyModel.of("qwen3_5_text")
    for name, *parts in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ]:
        matrices = [model.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        model.tensors[f"blk.0.{name}.weight"] = np.concatenate(matrices)
    assert_answers_like(
        model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")
    )


def test_fused_biases_are_read(tmp_path):
    model = TinyModel.of("granite")
    for kind in ("weight", "bias"):
        parts = [model.tensors.pop(f"blk.1.attn_{x}.{kind}") for x in "qkv"]
        model.tensors[f"blk.1.attn_qkv.{kind}"] = np.concatenate(parts)
    assert_answers_like(
        model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")
    )


@pytest.mark.parametrize(
    "arch", ["deepseek_v32", slow("glm4_moe"), slow("glm_moe_dsa"), "qwen3_5_moe_text"]
)
def test_the_mtp_layer_drafts_as_the_checkpoints_does(tmp_path, arch):
    model, accepted = TinyModel.of(arch), []
    for source in (model.write_checkpoint(tmp_path / "source"), model.write(tmp_path / "a.gguf")):
        llm = LocalLLM(str(source), speculative_config={"method": "mtp"})
        answers = llm.answers(sixteen_requests(longest=20, max_tokens=12))
        accepted.append((answers, llm.metric("vllm:spec_decode_num_accepted_tokens_total")))
    assert accepted[0] == accepted[1]
    assert accepted[0][1] > 0


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        slow("llama", {}),
        slow("qwen2", {}),
        slow("qwen3_5_moe_text", {}),
        ("granitemoe", {"tie_word_embeddings": True}),
        ("deepseek_v3", {}),
        slow("deepseek_v3", {"split_mla": False}),
    ],
)
def test_a_mixture_of_types_is_close_to_its_dequantised_weights(tmp_path, arch, changes):
    """Only the activations are rounded. Every token uses all four experts. With the portable
    kernels, the rounding is the same on every machine."""
    model = TinyModel.of(arch, **WIDE, **FEW_EXPERTS.get(arch, {}), **changes).quantize(mixed())
    oracle = load_oracle(model.write_checkpoint(tmp_path / "source"))
    llm = LocalLLM(str(model.write(tmp_path / "a.gguf")), kernels="portable")
    assert divergences(llm, oracle, PROMPT).mean() < 3e-3


def test_a_type_without_a_kernel_goes_through_int8_and_says_so(tmp_path, caplog):
    model = TinyModel.of("llama", **WIDE).quantize(mixed(["Q3_K", "Q4_K", "IQ3_S"]))
    llm = LocalLLM(str(model.write(tmp_path / "a.gguf")))
    oracle = load_oracle(model.write_checkpoint(tmp_path / "source"))
    assert divergences(llm, oracle, PROMPT).mean() < 3e-3
    assert caplog.text.count("converted to int8") == 2
    assert "Q3_K has no kernel, so its 6 tensors" in caplog.text


@pytest.mark.parametrize("dtype", ["Q4_K", "F16", slow("Q6_K")])
def test_a_tied_embedding_is_packed_once(tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    model = TinyModel.of("llama", **WIDE, tie_word_embeddings=True).quantize(lambda *_: dtype)
    file = model.write(tmp_path / "a.gguf")
    decoder = load(file).decoder
    assert decoder.embedding.table.encoded[0].data_ptr() == decoder.head.shard.encoded[0].data_ptr()
    assert cached_files(tmp_path)[0].size < 1.15 * file.stat().st_size


def test_variants_in_one_folder_keep_their_own_packed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    for dtype in ("Q8_0", "Q4_0"):
        load(TinyModel.of("llama").quantize(mixed([dtype])).write(tmp_path / f"{dtype}.gguf"))
    assert [file.state for file in cached_files(tmp_path)] == ["current", "current"]


def test_any_shard_or_their_folder_names_a_split_model(tmp_path):
    model, folder = TinyModel.of("llama"), tmp_path / "split"
    folder.mkdir()
    first = model.write(folder / "a.gguf", split_max_tensors=8, small_first_shard=True)
    (folder / "mmproj-F16.gguf").touch()
    last = folder / "a-00004-of-00004.gguf"
    assert_answers_like(model.write_checkpoint(tmp_path / "source"), last)
    assert ModelPlan(ModelOptions(str(folder))).snapshot.origin == first


@pytest.mark.parametrize(
    ("arch", "prefill", "decode"),
    [
        ("granitemoe", "-tp 1", "-tp 2 -ep"),
        slow("granitemoe", "-tp 8", "-dp 3"),
        slow("qwen3_moe", "-tp 2 -dp 2 -ep", "-tp 4"),
        slow("qwen3_5_moe_text", "-tp 1", "-tp 2 -ep"),
        slow("deepseek_v3", "-tp 2", "-tp 2 -dp 2 -ep"),
    ],
)
async def test_a_mixture_has_the_same_bits_in_any_batch_and_layout(
    servers, tmp_path, arch, prefill, decode
):
    changes = WIDE | FEW_EXPERTS[arch] | {"num_experts_per_tok": 2, "tie_word_embeddings": True}
    model = TinyModel.of(arch, **changes).quantize(mixed([*MIXTURE, "Q3_K"]))
    file = str(model.write(tmp_path / "a.gguf"))
    fleet = servers.start("up", file, "--prefill-args", prefill, "--decode-args", decode)
    requests = sixteen_requests(longest=70, max_tokens=4)
    llm = LocalLLM(file, enable_prefix_caching=False)
    alone = llm.one_by_one(requests)
    assert llm.answers(requests) == alone
    await assert_same_through_the_split(fleet, requests, alone)
