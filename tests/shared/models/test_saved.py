"""However a checkpoint was saved or edited, Baton reads it as transformers does."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import saved
from tests.support.engines import LocalLLM, greedy
from tests.support.oracle import assert_sampled_greedily, load_oracle
from tests.support.saved import EMBEDDING, HEAD, Draft, stale
from tests.support.tiny_configs import CONFIGS, DENSE, FULL, SLIDING

PROMPT = [7 * n % saved.VOCABULARY for n in range(40)]
MOE = [arch for arch in CONFIGS if arch not in DENSE]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = [
    None,
    {"type": "linear", "factor": 3},
    {"type": "dynamic", "factor": 2.0},
    {"type": "yarn", "factor": 2.0},
    {"rope_type": "default", "factor": 8.0, "mscale_all_dim": 1.0},
    YARN,
    YARN | {"type": "linear", "rope_theta": 300.0},
    YARN | {"truncate": False, "beta_fast": 8, "beta_slow": None},
    YARN | {"attention_factor": 1.3, "beta_fast": 0},
    YARN | {"mscale": 0.5, "mscale_all_dim": 1.5},
    LLAMA3,
    LLAMA3 | {"high_freq_factor": 1.0},
]
WRITERS = [
    [saved.one_file],
    [saved.shards],
    [saved.one_bin],
    [saved.bin_shards],
    [saved.old_bin],
    [saved.bin_of_strided_parameters],
    [stale(saved.shards), saved.one_file],
    [stale(saved.one_bin), saved.shards],
    [stale(saved.bin_shards), saved.one_bin],
]


def answer(folder, **flags):
    with LocalLLM(folder, **{"dtype": "float32", "max_model_len": 64} | flags) as llm:
        return llm.answer(PROMPT, greedy(4))


def assert_like_transformers(folder, **flags):
    found = answer(folder, **flags)
    assert_sampled_greedily(load_oracle(folder), PROMPT, found, tolerance=2e-4)
    return found


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def leave_out_defaults(draft):
    optional = "rms_norm_eps rope_theta norm_topk_prob routed_scaling_factor topk_method hidden_act"
    optional += " scoring_func max_position_embeddings tie_word_embeddings logits_scaling"
    for key in draft.rng.sample(optional.split(), 6):
        draft.config.pop(key, None)


def scale_rope(draft):
    if draft.arch.startswith("gemma4"):  # It has settings for each kind of layer.
        return add_rope_parameters(draft)
    draft.config["rope_scaling"] = draft.rng.choice(SCALINGS)


def add_rope_parameters(draft):
    rope = (draft.rng.choice(SCALINGS) or {}) | {"rope_theta": 50.0}
    if draft.arch.startswith("gemma4"):
        rope = {
            "rope_type": rope.pop("type", "default"),
            "original_max_position_embeddings": 64,
        } | rope
        rope = draft.config["rope_parameters"] | {draft.rng.choice([SLIDING, FULL]): rope}
    draft.config["rope_parameters"] = rope


def tie(draft):
    draft.config["tie_word_embeddings"] = True
    match draft.rng.choice(["both differ", "both shared", draft.embedding, draft.head]):
        case "both shared":
            draft.tensors[draft.embedding] = draft.tensors[draft.head]
        case name:
            draft.tensors.pop(name, None)


def use_aliases(draft):
    aliases = {
        "qwen3_moe": ("num_experts", "num_local_experts"),
        "mixtral": ("num_local_experts", "num_experts"),
        "deepseek_v2": ("n_routed_experts", "num_experts"),
        "deepseek_v3": ("n_routed_experts", "num_local_experts"),
        "deepseek_v32": ("n_routed_experts", "num_experts"),
    }
    usual, alias = aliases.get(draft.arch, ("torch_dtype", "dtype"))
    draft.config[alias] = draft.config.pop(usual)


def flip_settings(draft):
    """Some families read each of these, and the others pass over it."""
    settings = {
        "norm_topk_prob": not draft.config.get("norm_topk_prob"),
        "rope_interleave": False,
        "hidden_act": "swish",
        "sliding_window": 1 << 24,
        "auto_map": {"AutoConfig": "absent.Config"},
    }
    draft.config |= draft.rng.sample(sorted(settings.items()), 3)


def change_types(draft):
    kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    floats = {name: each for name, each in draft.tensors.items() if each.is_floating_point()}
    draft.tensors |= {name: each.to(draft.rng.choice(kinds)) for name, each in floats.items()}


def add_unused_tensors(draft):
    for name in ("layers.0.self_attn.rotary_emb.inv_freq", "layers.1.input_layernorm.bias"):
        draft.tensors[f"model.{name}"] = torch.ones(draft.config["hidden_size"])


def change_prefix(draft):
    if draft.arch == "deepseek_v4":  # transformers knows its publisher's names only as they are.
        return
    draft.rename(*draft.rng.choice([(r"^model\.", ""), ("^", "model.")]))


EDITS = [
    *(leave_out_defaults, scale_rope, add_rope_parameters, use_aliases, flip_settings),
    *(change_types, tie, add_unused_tensors, change_prefix),
]


@pytest.mark.parametrize(
    "seed",
    [
        *range(2),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6)),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(6, 16)),
    ],
)
@pytest.mark.parametrize("arch", CONFIGS)
def test_random_edits_and_ways_to_save(tmp_path, arch, seed):
    draft = Draft(arch, seed)
    for edit in EDITS:
        if draft.rng.random() < 0.5:
            edit(draft)
    folder = draft.save(tmp_path / "edited", *draft.rng.choice(WRITERS))
    found = assert_like_transformers(folder)
    if draft.rng.random() < 0.3:
        again, original = draft.save(tmp_path / "again", lambda *_: None), draft.rng.random() < 0.5
        size = draft.rng.choice(["50KB", "1GB"])
        oracle = load_oracle(folder)
        for weight in oracle.parameters():  # transformers cannot save the strides that it loads.
            weight.data = weight.data.contiguous()
        oracle.save_pretrained(again, save_original_format=original, max_shard_size=size)
        assert answer(again) == found


@pytest.mark.parametrize("arch", MOE)
def test_fused_experts_give_the_same_bits(tmp_path, arch):
    folder, fused = (Draft(arch).save(tmp_path / name) for name in ("original", "fused"))
    load_oracle(folder).save_pretrained(fused, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(fused / "model.safetensors"))
    assert answer(fused) == answer(folder)


def test_a_head_that_differs_from_the_embedding_is_not_tied(tmp_path):
    tied = Draft("llama", tie_word_embeddings=True).save(tmp_path / "tied")
    assert assert_like_transformers(tied) == answer(Draft("llama").save(tmp_path / "untied"))


@pytest.mark.parametrize("absent", [EMBEDDING, HEAD])
def test_either_tied_tensor_stands_in_for_the_other_only_if_they_are_tied(tmp_path, absent):
    draft = Draft("llama", tie_word_embeddings=True)
    del draft.tensors[absent]
    assert_like_transformers(draft.save(tmp_path))
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=f"lacks the tensor {absent}"):
        answer(tmp_path)


def test_rope_scaling_added_beside_rope_parameters_scales(tmp_path, caplog):
    folder = Draft("qwen3_moe", rope_scaling=None).save(tmp_path)
    load_oracle(folder).config.save_pretrained(folder)
    unscaled = answer(folder)
    edit_config(folder, rope_scaling=YARN | {"rope_theta": 1e6})
    assert assert_like_transformers(folder) != unscaled
    assert "rope_theta" not in caplog.text
    edit_config(folder, rope_scaling=YARN)
    assert_like_transformers(folder)
    assert 'add "rope_theta": 1000000.0 to rope_scaling' in caplog.text


@pytest.mark.parametrize("writers", WRITERS[1:])
def test_weight_files_are_chosen_as_transformers_chooses_them(tmp_path, writers):
    folder = Draft("llama").save(tmp_path / "odd", *writers)
    assert assert_like_transformers(folder) == answer(Draft("llama").save(tmp_path / "plain"))


def test_an_old_index_whose_shards_are_gone_is_passed_over(tmp_path):
    folder = Draft("llama").save(tmp_path, saved.shards, saved.one_file)
    for shard in folder.glob("model-*"):
        shard.unlink()
    assert_like_transformers(folder)


def test_the_configuration_may_name_the_weight_file(tmp_path):
    draft = Draft("llama", transformers_weights="tuned.safetensors")
    saved.one_file(draft.tensors, draft.save(tmp_path, stale(saved.one_file)), "tuned.safetensors")
    assert_like_transformers(tmp_path)


def test_v32s_list_of_layers_decides_which_are_dense(tmp_path):
    folder = Draft("deepseek_v32").save(tmp_path)
    edit_config(folder, first_k_dense_replace=0, mlp_layer_types=["dense", "sparse"])
    assert_like_transformers(folder)


@pytest.mark.parametrize("arch", ["mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
def test_a_sliding_window_is_obeyed(tmp_path, arch):
    settings = {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}
    found = assert_like_transformers(Draft(arch, **settings).save(tmp_path))
    edit_config(tmp_path, sliding_window=1 << 24)
    assert assert_like_transformers(tmp_path) != found


def test_without_a_stated_type_the_weights_decide_it(tmp_path):
    draft = Draft("llama")
    del draft.config["torch_dtype"]
    assert_like_transformers(draft.save(tmp_path), dtype="auto")
