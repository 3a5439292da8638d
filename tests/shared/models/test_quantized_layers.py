"""One layer in each quantised format: its weights are exactly those that the format defines."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import rows_of
from baton.shared.models.quantized import scheme_of
from baton.shared.ops.encodings.codes import Codes
from tests.support.packers import (
    Awq,
    Fp8,
    Gptq,
    Mxfp4,
    Nvfp4,
    PackQuantized,
    compressed_settings,
    modelopt_settings,
    named,
    quark_settings,
)

LAYER, OUTPUTS, INPUTS = "model.layers.0.mlp.up_proj", 200, 384
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
CODES = [
    *(Awq(group_size=size, version=v) for size in (32, 64, 128) for v in ("GEMM", "gemv")),
    *(Awq(group_size=size) for size in (-1, 16)),
    *(
        Gptq(bits, 64, symmetric, act_order, version)
        for bits in (2, 3, 4, 8)
        for symmetric, act_order in ((True, False), (False, True))
        for version in ("gptq", "gptq_v2")
    ),
    *(Gptq(4, size, act_order=True) for size in (-1, 32, 128, 256, 1024)),
    *(PackQuantized(bits, 128, symmetric, True) for bits in (4, 8) for symmetric in (False, True)),
    *(Mxfp4(publisher) for publisher in ("compressed", "modelopt", "quark")),
    *(Nvfp4(publisher) for publisher in ("compressed", "modelopt")),
]
FLOATS = {
    "fp8 by tensor": Fp8(FP8, shape=()),
    "fp8 with one inverse scale": Fp8(FP8, shape=(), name="weight_scale_inv"),
    "fp8 by channel": Fp8(FP8 | {"fmt": "float8_e4m3fn"}, (1, 0)),
    "fp8 with exponents": Fp8(
        FP8 | {"weight_block_size": [1, 32]}, (1, 32), name="weight_scale_inv", exponents=True
    ),
    "fbgemm": Fp8({"quant_method": "fbgemm_fp8"}, (1, 0)),
    "modelopt by tensor": Fp8(modelopt_settings("FP8"), shape=()),
    "modelopt by channel": Fp8(modelopt_settings("FP8_PER_CHANNEL_PER_TOKEN"), (1, 0), (-1,)),
    "modelopt by block": Fp8(modelopt_settings("FP8_PB_WO"), (128, 128), (2, 1, 3, 1)),
    "modelopt mxfp8": Fp8(modelopt_settings("MXFP8"), (1, 32), exponents=True),
    "quark by channel": Fp8(
        quark_settings(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=0), (1, 0), (-1,)
    ),
    "quark by block": Fp8(
        quark_settings(dtype="fp8_e4m3", qscheme="per_block", block_size=[64, 128]), (64, 128)
    ),
}


@pytest.fixture
def weight():
    return torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def read(tmp_path):
    def read(settings, tensors, layer=LAYER):
        (tmp_path / "config.json").write_text("{}")
        save_file(tensors, tmp_path / "model.safetensors")
        scheme = scheme_of(ModelConfig({"quantization_config": settings}), tmp_path)
        return scheme(Checkpoint(tmp_path), layer, OUTPUTS, INPUTS)

    return read


def assert_holds(matrix, exact):
    assert torch.equal(matrix.read(), exact)
    for rows in (range(1), range(37, 131), range(195, OUTPUTS)):
        assert torch.equal(rows_of(matrix, rows).read(), exact[rows.start : rows.stop])


@pytest.mark.parametrize("form", CODES, ids=repr)
def test_codes_are_kept_without_rounding(read, weight, form):
    tensors, exact = form(LAYER, weight)
    matrix = read(form.settings, tensors)
    assert_holds(matrix, exact)
    assert isinstance(matrix.encoding, Codes)
    assert matrix.encoding.bits == (8 if getattr(form, "bits", 4) == 8 else 4)


@pytest.mark.parametrize("form", FLOATS.values(), ids=FLOATS)
def test_fp8_is_dequantised(read, weight, form):
    tensors, exact = form(LAYER, weight)
    matrix = read(form.settings, tensors)
    assert_holds(matrix, exact)
    assert matrix.quantized and not matrix.encoding


class LargestResult(TorchFunctionMode):
    """Finds the most memory that an operation on a tensor allocates."""

    size = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = {each.untyped_storage().data_ptr() for each in arguments if torch.is_tensor(each)}
        if given and torch.is_tensor(result) and result.untyped_storage().data_ptr() not in given:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    "form", [Awq(), Gptq(act_order=True), PackQuantized(), Mxfp4("quark"), Nvfp4("modelopt")]
)
def test_only_the_rows_that_are_asked_for_are_unpacked(read, weight, form):
    rows = rows_of(read(form.settings, form(LAYER, weight)[0]), range(40, 48))
    with LargestResult() as largest:
        rows.read_encoded()
    assert 0 < largest.size <= 4 * 8 * INPUTS


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_zero_point_of_zero_survives_gptqs_first_version(read, weight, bits):
    weight[::3] = weight[::3].abs()
    form = Gptq(bits)
    assert (form.quantized(LAYER, weight)[2] == 0).any()
    tensors, exact = form(LAYER, weight)
    assert_holds(read(form.settings, tensors), exact)


def test_mxfp4_is_what_transformers_makes_of_it(read):
    torch.manual_seed(0)
    blocks = torch.randint(256, (1, OUTPUTS, INPUTS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, blocks.shape[:-1], dtype=torch.uint8)
    tensors = named(LAYER, weight=blocks[0].flatten(1), weight_scale=scales[0])
    exact = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    assert_holds(read(Mxfp4("quark").settings, tensors), exact)


def integers(bits, group=None, symmetric=True, strategy=None):
    strategy = strategy or ("group" if group else "channel")
    return {"num_bits": bits, "group_size": group, "symmetric": symmetric, "strategy": strategy}


def floats(bits, strategy, **others):
    return {"type": "float", "num_bits": bits, "strategy": strategy, **others}


@pytest.mark.parametrize(
    ("layout", "weights", "scales"),
    [
        *(
            ("pack-quantized", integers(bits, 128, symmetric), (OUTPUTS, 3))
            for bits in (2, 3, 4, 6, 8)
            for symmetric in (True, False)
        ),
        ("pack-quantized", integers(4), (OUTPUTS, 1)),
        ("pack-quantized", integers(8, symmetric=False), (OUTPUTS, 1)),
        ("pack-quantized", integers(4, symmetric=False, strategy="tensor"), (1,)),
        ("int-quantized", integers(4, 32), (OUTPUTS, 12)),
        ("int-quantized", integers(8, symmetric=False), (OUTPUTS, 1)),
        ("int-quantized", integers(8), (OUTPUTS, 1)),
        ("float-quantized", floats(8, "tensor"), (1,)),
        ("naive-quantized", floats(8, "channel"), (OUTPUTS, 1)),
        ("float-quantized", floats(8, "block", block_structure=[128, 128]), (2, 3)),
        ("mxfp8-quantized", floats(8, "group", group_size=32), (OUTPUTS, 12)),
        ("mxfp4-pack-quantized", floats(4, "group", group_size=32), (OUTPUTS, 12)),
        ("nvfp4-pack-quantized", floats(4, "tensor_group", group_size=16), (OUTPUTS, 24)),
    ],
)
def test_compressed_tensors_own_compressor_is_undone(read, weight, layout, weights, scales):
    """The library decompresses to bf16, so its result is compared in that type. Its own steps in
    fp32 then give the exact weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    scale = (2 ** -(3 * torch.rand(scales))).to(torch.float8_e4m3fn).float()
    scale = 2 ** scale.log2().round() if layout.startswith("mx") else scale
    zeros = torch.randint(-2, 2, scales).char() if not scheme.weights.symmetric else None
    divisor = torch.tensor([1.7]) if layout.startswith("nv") else None
    state = {"weight_scale": scale, "weight_zero_point": zeros, "weight_global_scale": divisor}
    state = {name: each for name, each in state.items() if each is not None}
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state | {"weight": weight}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    settings = json.loads(json.dumps(config.model_dump()))

    matrix = read(settings, named(LAYER, **stored))
    assert_holds(matrix, fake_quantize(weight, scale, zeros, scheme.weights, global_scale=divisor))
    decompressed = compressor.decompress(stored, scheme)["weight"]
    assert torch.equal(matrix.read().bfloat16(), decompressed.bfloat16())


def test_an_index_that_was_never_filled_in_leaves_the_order(read, weight):
    tensors, exact = PackQuantized()(LAYER, weight)
    tensors[f"{LAYER}.weight_g_idx"] = torch.full((INPUTS,), -1, dtype=torch.int32)
    assert_holds(read(PackQuantized().settings, tensors), exact)


@pytest.mark.parametrize("pattern", [r"+:.*\.w3", r".*\.up_proj$"])
def test_gptqs_first_matching_override_applies_under_either_name(read, weight, pattern):
    own = {"bits": 8, "group_size": 128, "sym": False, "desc_act": True}
    dynamic = {"-:.*down_proj": {}, "up_proj": {"bits": 3}, pattern: own, ".*up": {"bits": 2}}
    tensors, exact = Gptq(8, 128, False, True)("model.layers.0.block_sparse_moe.w3", weight)
    assert_holds(read(Gptq(symmetric=True).settings | {"dynamic": dynamic}, tensors), exact)


@pytest.mark.parametrize(
    ("chosen", "others"),
    [([LAYER], ["re:.*", "Linear"]), (["re:.*up_proj"], ["Linear"]), (["Linear"], ["re:up_proj"])],
)
def test_a_name_goes_before_a_pattern_and_that_before_a_class(read, weight, chosen, others):
    form = PackQuantized(8)
    groups = {"a": (others, Nvfp4("compressed").weights), "b": (chosen, form.weights)}
    tensors, exact = form(LAYER, weight)
    assert_holds(read(compressed_settings("mixed-precision", **groups), tensors), exact)


def with_weights(**weights):
    return compressed_settings("pack-quantized", g=(["Linear"], weights))


TWO_GROUPS = {"a": (["re:.*q_proj"], integers(4)), "b": (["re:.*k_proj"], integers(8))}


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        (Awq(), {"version": "gemv_fast"}, "version gemv_fast"),
        (Awq(), {"backend": "llm-awq"}, "version llm-awq"),
        (Awq(), {"bits": 8}, "8 bits"),
        (Awq(), {"version": "gemv"}, "qweight has shape"),
        (Awq(), {"group_size": 128}, "qzeros has shape"),
        (Awq(), {"quant_method": "gptq"}, "qweight has shape"),
        (Awq(), {"quant_method": "fp8"}, "qweight is quantised in a way"),
        (Gptq(), {"checkpoint_format": "marlin"}, "format marlin"),
        (Gptq(), {"is_marlin_format": True}, "is_marlin_format"),
        (Gptq(), {"bits": 5}, "5 bits"),
        (Gptq(), {"bits": "4"}, "bits must be int"),
        (Gptq(), {"group_size": 0}, "group_size is 0"),
        (Gptq(), {"group_size": 24}, "multiple of 16"),
        (Gptq(), {"rotation": "hadamard"}, "rotation"),
        (Gptq(), {"adapter": {"name": "lora"}}, "adapter"),
        (Gptq(), {"dynamic": {"+:(": {}}}, "no regular expression"),
        (Gptq(), {"dynamic": {".*": {"bits": 7}}}, "7 bits"),
        (PackQuantized(), {"transform_config": {"config_groups": {}}}, "transform_config"),
        (PackQuantized(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (PackQuantized(), {"format": "dense"}, "format dense"),
        (PackQuantized(), with_weights(type="float", num_bits=6), "num_bits 6"),
        (PackQuantized(), with_weights(strategy="block"), "strategy block"),
        (PackQuantized(), with_weights(**integers(8, 16)), "multiple of 32"),
        (PackQuantized(), with_weights(**integers(4, 64)), "weight_scale has shape"),
        (PackQuantized(), PackQuantized(act_order=True).settings, "lacks .*weight_g_idx"),
        (PackQuantized(), compressed_settings("pack-quantized", **TWO_GROUPS), "none of the"),
        (PackQuantized(), compressed_settings("pack-quantized", g=(["Embedding"], {})), "Embed"),
        (Nvfp4("compressed"), Mxfp4("compressed").settings, "weight_scale has shape"),
        (Nvfp4("modelopt"), {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            Nvfp4("modelopt"),
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}},
            "W8A16",
        ),
        (Mxfp4("quark"), quark_settings(dtype="uint4", qscheme="per_group"), "uint4"),
        (Mxfp4("quark"), {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
    ],
)
def test_unsupported_settings_are_named_before_anything_is_read(read, weight, form, change, cause):
    with pytest.raises(SetupError, match=cause):
        read(form.settings | change, form(LAYER, weight)[0])


def test_mlx_is_named_and_not_taken_for_gptq(tmp_path):
    settings = {"group_size": 64, "bits": 4}
    config = {"model_type": "llama", "quantization": settings, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="quantised for MLX"):
        scheme_of(ModelConfig.read(tmp_path), tmp_path)


def test_a_tensor_that_transforms_the_input_is_refused(read, weight):
    form = Nvfp4("modelopt")
    tensors = form(LAYER, weight)[0] | named(LAYER, pre_quant_scale=torch.ones(INPUTS))
    with pytest.raises(SetupError, match="pre_quant_scale"):
        read(form.settings, tensors)


@pytest.mark.parametrize(
    ("form", "change", "tensors", "cause"),
    [
        (Gptq(), {"sym": True}, {}, "not symmetric"),
        (Gptq(symmetric=True), {"checkpoint_format": "gptq_v2"}, {}, "checkpoint_format is wrong"),
        (Gptq(act_order=True), {"desc_act": False}, {}, "g_idx reorders"),
        (Gptq(act_order=True), {}, {"g_idx": torch.zeros(INPUTS).int()}, "groups of 32"),
        (Gptq(), {}, {"bias": torch.ones(OUTPUTS)}, "bias is not zero"),
        (PackQuantized(), {}, {"weight_zero_point": torch.full((OUTPUTS, 12), 8).char()}, "4 bits"),
    ],
)
def test_values_that_contradict_the_settings_are_named(read, weight, form, change, tensors, cause):
    matrix = read(form.settings | change, form(LAYER, weight)[0] | named(LAYER, **tensors))
    with pytest.raises(SetupError, match=cause):
        matrix.read()
