"""An `LLM` that has been given new weights is the same as one that started with them."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from baton.shared.models.versions import Versions
from tests.support.engines import LocalLLM, greedy
from tests.support.gguf_files import TinyModel
from tests.support.models import random_tokens
from tests.support.tiny import make_tiny

SMALL = {"vocab_size": 2048}
REQUESTS = [(random_tokens(length, end=2000), greedy(12)) for length in (5, 90)]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
BALANCED = {"data_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
BALANCED["eplb_config"] = {"step_interval": 2, "window_size": 2, "num_redundant_experts": 2}


@pytest.mark.parametrize(
    ("arch", "options"),
    [("deepseek_v32", MTP | BALANCED), ("qwen3_5_moe_text", {}), ("gemma4_text", {})],
)
def test_it_answers_as_a_new_one_and_reuses_no_prefix(tiny_of, tmp_path, arch, options):
    old, new = (tiny_of(arch, seed, **SMALL) for seed in (0, 1))
    with LocalLLM(new) as fresh:
        expected = fresh.one_by_one(REQUESTS)
    with LocalLLM(old, **options) as llm:
        before = llm.one_by_one(REQUESTS)
        assert before != expected
        assert "enable_eplb" not in options or llm.metric("baton:expert_rebalances_total")
        with pytest.raises(ValueError, match="vocabulary: 1024 against 2048"):
            llm.update_weights_from_disk(make_tiny(arch, tmp_path, vocab_size=1024))
        assert llm.one_by_one(REQUESTS) == before
        hits = llm.metric("vllm:prefix_cache_hits_total")
        assert hits
        llm.update_weights_from_disk(new)
        assert llm.one_by_one(REQUESTS) == expected
        assert llm.reset_prefix_cache()
        assert llm.one_by_one(REQUESTS) == expected
        assert llm.metric("vllm:prefix_cache_hits_total") == hits


def test_an_update_that_cannot_be_noted_for_a_restart_still_ends(tiny_of, caplog):
    old, new = (tiny_of("gemma4_text", seed, **SMALL) for seed in (0, 1))
    with LocalLLM(old) as llm, mock.patch.object(Versions, "adopt", side_effect=OSError("gone")):
        before = llm.answer(*REQUESTS[0])
        llm.update_weights_from_disk(new)
        assert llm.answer(*REQUESTS[0]) != before
    assert "will have its earlier weights: gone" in caplog.text


def test_a_gguf_file_can_follow_another(tmp_path):
    model = TinyModel.of("qwen3_moe")
    old = model.write(tmp_path / "old.gguf")
    model.tensors["output_norm.weight"] = -model.tensors["output_norm.weight"]
    new = model.write(tmp_path / "new.gguf")
    with LocalLLM(str(new)) as fresh, LocalLLM(str(old)) as llm:
        before = llm.answer([5, 6], greedy(4))
        llm.update_weights_from_disk(new)
        assert before != llm.answer([5, 6], greedy(4)) == fresh.answer([5, 6], greedy(4))


def test_earlier_updates_leave_no_packed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(cache := tmp_path / "cache"))
    with LocalLLM(make_tiny("llama", tmp_path / "0", **SMALL)) as llm:
        (first,) = cache.glob("*.packed")
        for seed in (1, 2, 3):
            llm.update_weights_from_disk(make_tiny("llama", tmp_path / str(seed), seed, **SMALL))
            shutil.rmtree(tmp_path / str(seed))
            llm.one_by_one(REQUESTS)
        (last,) = set(cache.glob("*.packed")) - {first}
        mapped = Path("/proc/self/maps").read_text()
        assert str(last) in mapped and str(first) not in mapped
