"""Whole checkpoints in AWQ, GPTQ, compressed-tensors, ModelOpt and Quark."""

import itertools
import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.encodings.codes import Codes
from baton.shared.options import ModelOptions
from tests.support.engines import LocalLLM
from tests.support.gguf_files import TinyModel
from tests.support.models import random_tokens
from tests.support.oracle import divergences, load_oracle
from tests.support.packed import load
from tests.support.packers import (
    Awq,
    DeepseekV4,
    Fp8,
    GptOss,
    Gptq,
    Mixed,
    Mxfp4,
    Nvfp4,
    PackQuantized,
    compressed_settings,
)
from tests.support.quantizers import compressed_tensors, fp8, is_any_linear, quantize_checkpoint
from tests.support.sameness import (
    SMALL_VOCABULARY,
    as_served,
    assert_same_through_the_split,
    served_answers,
    sixteen_requests,
)
from tests.support.tiny import write_json

SMALL = {"vocab_size": 2056, "num_hidden_layers": 2}
ACT_ORDER = Gptq(act_order=True)
FORMATS = {
    "awq": Awq(group_size=64),
    "gptq": Gptq(4, 128, symmetric=True),
    "gptq-act-order": ACT_ORDER,
    "gptq-8": Gptq(8, -1, version="gptq_v2"),
    "gptq-dynamic": Mixed(
        Gptq().settings | {"dynamic": {"-:.*k_proj": {}, r"+:.*\.(up_proj|w3)": {"bits": 8}}},
        {"k_proj": None, "up_proj": Gptq(8), "w3": Gptq(8), "": Gptq()},
    ),
    "int4-act-order": PackQuantized(symmetric=True, act_order=True),
    "mxfp4": Mxfp4("quark"),
    "nvfp4": Nvfp4("modelopt"),
    "mixed-precision": Mixed(
        compressed_settings(
            "mixed-precision",
            a=(["re:.*self_attn"], {"type": "float", "num_bits": 8, "strategy": "channel"}),
            b=(["Linear"], Nvfp4("compressed").weights),
        ),
        {"self_attn": Fp8({}, (1, 0)), "": Nvfp4("compressed")},
    ),
}


def cases(architectures, formats, quick):
    return [
        pytest.param(arch, name, marks=() if (arch, name) in quick else pytest.mark.slow)
        for arch in architectures
        for name in formats
    ]


@pytest.mark.parametrize(
    ("arch", "name"),
    cases(
        ("deepseek_v3", "mixtral", "qwen3_moe"),
        FORMATS,
        {("deepseek_v3", "gptq-act-order"), ("qwen3_moe", "awq")},
    ),
)
def test_logits_agree_with_transformers_on_the_dequantised_weights(tiny_of, tmp_path, arch, name):
    model = tiny_of(arch, smooth=True, **SMALL)
    folder, twin = quantize_checkpoint(model, FORMATS[name], tmp_path, is_any_linear)
    oracle = load_oracle(twin)
    for kernels in ("auto", "torch"):
        llm = LocalLLM(folder, kernels=kernels)
        assert divergences(llm, oracle, random_tokens(48, end=2000)).mean() < 0.005
        decoder = llm.engine.model.decoder
        experts = decoder.layers[-1].feed_forward.experts
        for matrices in (*experts.gate_up.parts, experts.down, decoder.head.shard):
            assert isinstance(matrices.format.encoding, Codes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "form"),
    [
        ("glm4_moe", fp8),
        ("glm_moe_dsa", fp8),
        ("kimi_k2", PackQuantized(symmetric=True)),
        ("minimax_m2", fp8),
        ("qwen2", Awq(group_size=64)),
        ("qwen2", compressed_tensors),
        ("qwen3_5_moe_text", fp8),
        ("qwen3_5_text", ACT_ORDER),
        ("qwen3_next", Awq(group_size=64)),
    ],
)
def test_a_family_in_a_format_that_it_is_published_in(tiny_of, tmp_path, arch, form):
    folder, twin = quantize_checkpoint(
        tiny_of(arch, smooth=True, **SMALL_VOCABULARY), form, tmp_path
    )
    prompt = random_tokens(32, end=2000)
    assert divergences(LocalLLM(folder), load_oracle(twin), prompt).mean() < 0.01


@pytest.mark.parametrize(
    ("arch", "form", "matrices"),
    [
        ("gpt_oss", GptOss(), r"experts\.\w+_proj$"),
        ("deepseek_v4", DeepseekV4(), r"(\.w[123]|\.w[qo]_[ab]|attn\.wkv|\.[eh]_proj)\.weight$"),
    ],
)
def test_experts_that_are_published_in_fp4_stay_so(tiny_of, tmp_path, arch, form, matrices):
    model = tiny_of(arch, smooth=True, **SMALL_VOCABULARY)
    torch.manual_seed(0)  # V4's scales are random.
    folder, twin = quantize_checkpoint(model, form, tmp_path, lambda n, _: re.search(matrices, n))
    llm, prompt = LocalLLM(folder), random_tokens(32, end=2000)
    assert divergences(llm, load_oracle(twin), prompt).mean() < 0.01
    experts = llm.engine.model.decoder.layers[-1].feed_forward.experts
    assert all(each.format.encoding.bits == 4 for each in (*experts.gate_up.parts, experts.down))


BALANCED = "--enable-eplb --eplb-config.step_interval=3 --eplb-config.num_redundant_experts=4"
REQUESTS = sixteen_requests(longest=40, max_tokens=8)


def test_experts_with_orders_of_their_own_give_the_same_bits_in_any_batch(tiny_of, tmp_path):
    folder, _ = quantize_checkpoint(tiny_of("deepseek_v3", **SMALL), ACT_ORDER, tmp_path)
    llm = LocalLLM(folder, enable_prefix_caching=False, max_num_batched_tokens=23)
    assert llm.answers(REQUESTS) == llm.one_by_one(REQUESTS)
    orders = llm.engine.model.decoder.layers[-1].feed_forward.experts.down.order
    assert len(orders.unique(dim=0)) == 16


@pytest.mark.layouts
@pytest.mark.parametrize(
    ("arch", "name", "layout"),
    [  # In the slow set, each format meets each layout, and the models take turns.
        pytest.param(arch, name, layout, marks=(pytest.mark.slow, pytest.mark.exhaustive)[n % 2])
        for n, (arch, name, layout) in enumerate(
            itertools.product(
                ("deepseek_v32", "qwen3_moe"),
                ("gptq-act-order", "awq", "nvfp4"),
                (f"-tp 2 -ep {BALANCED}", "-dp 3", "-tp 4"),
            )
        )
    ],
)
async def test_a_layout_gives_the_bits_of_one_process(
    servers, tiny_of, tmp_path, arch, name, layout
):
    folder, _ = quantize_checkpoint(tiny_of(arch, **SMALL), FORMATS[name], tmp_path, is_any_linear)
    worker = servers.start("serve", folder, *layout.split())
    assert await served_answers(worker, REQUESTS) == as_served(LocalLLM(folder).answers(REQUESTS))
    assert (await worker.metric("baton:expert_rebalances_total") > 0) == (BALANCED in layout)


@pytest.mark.layouts
async def test_act_order_gives_the_same_bits_through_a_split_of_unlike_layouts(
    servers, tiny_of, tmp_path
):
    folder, _ = quantize_checkpoint(tiny_of("deepseek_v3", **SMALL), ACT_ORDER, tmp_path)
    fleet = servers.start("up", folder, "--decode-args", "-tp 2 -ep")
    await assert_same_through_the_split(fleet, REQUESTS, LocalLLM(folder).answers(REQUESTS))


@pytest.fixture
def llama(tiny_of):
    return tiny_of("llama", vocab_size=64, num_hidden_layers=1)


def head_of(folder):
    return load(folder).decoder.head.shard


def move_settings(folder, file, settings):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    write_json(folder / "config.json", config)
    write_json(folder / file, settings)


def as_one_file(folder, name, save):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {key: each.clone() for key, each in load_file(shard).items()}
    for file in list(folder.glob("model*")):
        file.unlink()
    save(tensors, folder / name)


@pytest.mark.parametrize(
    ("form", "file", "settings", "weights"),
    [
        (
            ACT_ORDER,
            "quantize_config.json",
            {"bits": 4, "group_size": 32, "desc_act": True},
            "gptq_model-4bit-32g.safetensors",
        ),
        (
            Awq(),
            "quant_config.json",
            {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"},
            "pytorch_model.bin",
        ),
        (
            Nvfp4("modelopt"),
            "hf_quant_config.json",
            {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}},
            "model.safetensors",
        ),
    ],
)
def test_a_quantisers_own_files_are_read(llama, tmp_path, form, file, settings, weights):
    folder, _ = quantize_checkpoint(llama, form, tmp_path, is_any_linear)
    expected = head_of(folder).encoded[0].clone()
    move_settings(folder, file, settings)
    as_one_file(folder, weights, torch.save if weights.endswith(".bin") else save_file)
    assert torch.equal(head_of(folder).encoded[0], expected)


def test_editing_a_quantisers_settings_packs_the_weights_anew(llama, tmp_path):
    folder, _ = quantize_checkpoint(llama, Gptq(), tmp_path, is_any_linear)
    move_settings(folder, "quantize_config.json", Gptq().settings)
    before = head_of(folder).encoded[0].clone()
    write_json(folder / "quantize_config.json", Gptq(version="gptq_v2").settings)
    assert not torch.equal(head_of(folder).encoded[0], before)


def test_a_quantised_head_is_used_although_the_embeddings_are_tied(tiny_of, tmp_path):
    model = tiny_of("llama", vocab_size=64, num_hidden_layers=1, tie_word_embeddings=True)
    folder, _ = quantize_checkpoint(model, Gptq(), tmp_path, is_any_linear)
    assert isinstance(head_of(folder).format.encoding, Codes)


def test_two_of_autogptqs_models_in_a_folder_are_refused(llama, tmp_path):
    folder, _ = quantize_checkpoint(llama, Gptq(), tmp_path)
    as_one_file(folder, "gptq_model-4bit-32g.safetensors", save_file)
    (folder / "gptq_model-4bit--1g.safetensors").touch()
    with pytest.raises(SetupError, match="several models"):
        ModelPlan(ModelOptions(str(folder)))


@pytest.mark.parametrize(
    ("form", "accepted", "refused"),
    [
        (Awq(), ["awq", "awq_marlin", "moe_wna16"], "gptq"),
        (Gptq(), ["gptq", "gptq_marlin", "moe_wna16"], "gguf"),
        (PackQuantized(), ["compressed-tensors"], "mxfp4"),
        (Mxfp4("quark"), ["quark", "mxfp4"], "modelopt"),
        (Nvfp4("modelopt"), ["modelopt", "modelopt_fp4"], "modelopt_mxfp8"),
        (Fp8({"quant_method": "fp8"}), ["fp8"], "compressed-tensors"),
    ],
)
def test_the_flag_may_name_the_checkpoints_own_format(llama, tmp_path, form, accepted, refused):
    model = str(quantize_checkpoint(llama, form, tmp_path)[0])
    for name in accepted:
        assert ModelPlan(ModelOptions(model, quantization=name)).precision.quantization is None
    with pytest.raises(SetupError, match=f"{refused} names .* has the format {accepted[0]}"):
        ModelPlan(ModelOptions(model, quantization=refused))


def test_the_flag_may_name_gguf(tmp_path):
    file = str(TinyModel.of("llama").write(tmp_path / "a.gguf"))
    assert ModelPlan(ModelOptions(file, quantization="gguf")).precision.quantization is None
    with pytest.raises(SetupError, match="has the format gguf"):
        ModelPlan(ModelOptions(file, quantization="awq"))


def test_the_flag_cannot_give_a_float_checkpoint_a_format(llama):
    with pytest.raises(ValueError, match=r"fp8 names .* is not quantised"):
        LocalLLM(llama, quantization="fp8")


@pytest.mark.parametrize(("form", "lines"), [(Nvfp4("modelopt"), 1), (Awq(), 0)])
def test_a_scheme_that_is_not_applied_gets_one_line(llama, tmp_path, caplog, form, lines):
    with caplog.at_level(logging.INFO, "baton"):
        load(quantize_checkpoint(llama, form, tmp_path)[0])
    assert caplog.text.count("activations and the KV cache is not applied") == lines
