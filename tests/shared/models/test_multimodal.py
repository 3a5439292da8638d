"""Of a multimodal checkpoint, Baton runs the text model."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Kimi_K25Config

from baton.shared.errors import SetupError
from baton.shared.models.config import ModelConfig, end_tokens
from tests.support.engines import LocalLLM, greedy
from tests.support.oracle import assert_sampled_greedily, load_oracle
from tests.support.saved import Draft
from tests.support.tiny import write_json

PROMPT = list(range(3, 43))
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
VISION |= {"num_hidden_layers": 1, "pos_emb_height": 2, "pos_emb_width": 2}


def answer(folder):
    with LocalLLM(folder, max_model_len=64) as llm:
        return llm.answer(PROMPT, greedy(4))


def published_kimi():
    draft = Draft("kimi_k2", eos_token_id=9)
    draft.rename("^", "language_model.")
    draft.tensors["vision_tower.patch_embed.proj.bias"] = torch.zeros(32)
    draft.config = {
        "model_type": "kimi_k25",
        "text_config": draft.config,
        "vision_config": VISION,
        "projection_hidden_size": 32,
        "tie_word_embeddings": False,
    }
    return draft


def test_the_publishers_layout_gives_the_text_models_bits(tmp_path):
    folder = published_kimi().save(tmp_path / "whole")
    found = answer(folder)
    assert_sampled_greedily(load_oracle(folder), PROMPT, found)
    assert found == answer(Draft("kimi_k2").save(tmp_path / "text"))
    assert end_tokens(folder) == {9}


@pytest.mark.parametrize("original", [True, False])
def test_a_model_that_transformers_saved(tmp_path, original):
    draft = published_kimi()
    settings = {key: value for key, value in draft.config.items() if key != "model_type"}
    draft.save(tmp_path)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(Kimi_K25Config(**settings)).float()
    model.save_pretrained(tmp_path, save_original_format=original)
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_sampled_greedily(load_oracle(tmp_path), PROMPT, answer(tmp_path))


@pytest.mark.parametrize("arch", ["qwen3_5", "qwen3_5_moe"])
def test_qwens_layout_gives_the_text_models_bits(tmp_path, arch):
    draft = Draft(f"{arch}_text")
    expected = answer(draft.save(tmp_path / "text"))
    draft.rename(r"^model\.", "model.language_model.")
    draft.tensors["model.visual.merger.norm.bias"] = torch.zeros(32)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    draft.config = {"model_type": arch, "text_config": draft.config, "vision_config": vision}
    folder = draft.save(tmp_path / "whole")
    assert answer(folder) == expected
    assert_sampled_greedily(oracle := load_oracle(folder), PROMPT, expected)
    oracle.save_pretrained(again := draft.save(tmp_path / "again"))
    assert answer(again) == expected


@pytest.mark.parametrize("arch", ["gemma4", "gemma4_unified"])
def test_gemmas_layout_gives_the_text_models_bits(tmp_path, arch):
    draft = Draft(f"{arch}_text")
    expected = answer(draft.save(tmp_path / "text"))
    draft.rename(r"^model\.", "model.language_model.")
    draft.tensors["model.embed_vision.embedding_projection.weight"] = torch.zeros(32, 32)
    draft.config = {"model_type": arch, "text_config": draft.config, "tie_word_embeddings": False}
    folder = draft.save(tmp_path / "whole")
    assert answer(folder) == expected
    assert_sampled_greedily(oracle := load_oracle(folder), PROMPT, expected)
    oracle.save_pretrained(again := draft.save(tmp_path / "again"))
    assert answer(again) == expected


def test_the_quantisation_may_be_stated_at_either_level(tmp_path):
    config, settings = published_kimi().config, {"quantization_config": {"quant_method": "fp8"}}
    for whole in (config | settings, config | {"text_config": config["text_config"] | settings}):
        write_json(tmp_path / "config.json", whole)
        assert (
            ModelConfig.read(tmp_path).section("quantization_config").text("quant_method") == "fp8"
        )


def test_a_missing_text_model_is_named(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "kimi_k25"})
    with pytest.raises(SetupError, match="lacks text_config"):
        ModelConfig.read(tmp_path)
