import json

import pytest
from safetensors.torch import load_file, save_file

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.interface import Scoring
from baton.shared.options import ModelOptions
from tests.support.engines import LocalLLM
from tests.support.models import random_tokens
from tests.support.oracle import divergences, load_oracle
from tests.support.quantizers import ascend, compressed_tensors, fp8, quantize_checkpoint

SCHEMES = [fp8, compressed_tensors, ascend]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_checkpoint_agrees_with_its_dequantised_weights(
    tiny_of, tmp_path, scheme, kernels
):
    folder, twin = quantize_checkpoint(tiny_of("deepseek_v3", smooth=True), scheme, tmp_path)
    llm = LocalLLM(folder, kernels=kernels, speculative_config={"method": "mtp"})
    assert divergences(llm, load_oracle(twin), random_tokens(128)).mean() < 0.01

    layer = llm.engine.model.decoder.layers[-1]
    for matrices in (*layer.feed_forward.experts.gate_up.parts, layer.attention.output.shard):
        form = matrices.format
        held = sum(tensor.nbytes for tensor in matrices.encoded)
        assert held <= 1.07 * len(matrices.encoded[0]) * form.rows * form.inputs
        assert form.encoding.rotated == (scheme is fp8)


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def test_an_older_ascend_export_without_its_mtp_layer_loads(tiny_of, tmp_path):
    folder, _ = quantize_checkpoint(tiny_of("deepseek_v3"), ascend, tmp_path)
    edit(folder / "config.json", lambda config: config.update(model_type="deepseekv2"))
    (file,) = folder.glob("*.safetensors")
    save_file({k: v.clone() for k, v in load_file(file).items() if ".layers.3." not in k}, file)
    router = ModelPlan(ModelOptions(str(folder))).local_decoder.layers[-1].feed_forward.router
    assert router.rule.scoring == Scoring.SIGMOID
    with pytest.raises(SetupError, match=r"lacks the tensor model\.layers\.3\.enorm"):
        ModelPlan(ModelOptions(str(folder), mtp=True))


@pytest.mark.parametrize(
    ("scheme", "change", "named"),
    [
        (fp8, {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
        (fp8, {"weight_block_size": None}, "weight_block_size"),
        (fp8, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (fp8, {"quant_method": "gptq", "bits": 4}, "type F8_E4M3"),
        (compressed_tensors, {"format": "marlin-24"}, "marlin-24"),
        (
            compressed_tensors,
            {"config_groups": {"g": {"weights": {"symmetric": False}}}},
            "lacks the tensor .*weight_zero_point",
        ),
        (compressed_tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "type I8"),
    ],
)
def test_an_unsupported_format_is_named(tiny_of, tmp_path, scheme, change, named):
    folder, _ = quantize_checkpoint(tiny_of("deepseek_v3"), scheme, tmp_path)
    edit(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(SetupError, match=named):
        ModelPlan(ModelOptions(str(folder)))


def test_asymmetric_ascend_weights_are_refused(tiny_of, tmp_path):
    folder, _ = quantize_checkpoint(tiny_of("deepseek_v3"), ascend, tmp_path)
    (file,), name = folder.glob("*.safetensors"), "model.layers.0.mlp.up_proj.weight_offset"
    save_file({k: v + 1 if k == name else v.clone() for k, v in load_file(file).items()}, file)
    with pytest.raises(SetupError, match=name):
        ModelPlan(ModelOptions(str(folder))).load()
