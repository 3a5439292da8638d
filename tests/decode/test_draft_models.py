"""Drafts from a second checkpoint: Gemma 4's assistant, or a file with an MTP layer."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.decode.assistant import AssistantDrafter
from baton.offline.arguments import options_of
from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.models.model_folder import read_json
from baton.shared.options import ModelOptions
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from tests.support import gguf_windowed
from tests.support.engines import LocalLLM, greedy
from tests.support.gguf_files import VOCABULARY, TinyModel, write_file
from tests.support.models import PRECISIONS, random_tokens
from tests.support.oracle import load_oracle
from tests.support.sameness import (
    ACCEPTED,
    DRAFTED,
    SMALL_VOCABULARY,
    assert_same_in_one_process,
    assert_same_through_the_split,
    sixteen_requests,
)
from tests.support.tiny import make_assistant

GEMMA, UNIFIED = "gemma4_text", "gemma4_unified_text"
PROMPT = random_tokens(70, end=2000)  # The windows have 32 tokens.
REQUESTS = sixteen_requests(longest=100, max_tokens=10)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def pair_of(tiny_of, tmp_path_factory):
    def make(arch, **changes):
        assistant = make_assistant(arch, tmp_path_factory.mktemp(arch), VOCABULARY, **changes)
        return tiny_of(arch, **SMALL_VOCABULARY), str(assistant)

    return make


def drafting(model):
    return {"model": str(model), "num_speculative_tokens": 2}


def draft_logits(model, speculation, params, **settings):
    """Returns the answer's tokens, and the logits behind each draft token."""
    with LocalLLM(str(model), speculative_config=speculation, max_model_len=256, **settings) as llm:
        drafter, seen = llm.engine.executor.driver.runner.drafter, []
        head = drafter._head
        with mock.patch.object(
            drafter, "_head", lambda batch: seen.append(head(batch).clone()) or seen[-1]
        ):
            answer = llm.answer(PROMPT, params)
    return [each.token for each in answer], torch.cat(seen)


@torch.inference_mode()
def expected_logits(oracle, assistant, tokens, drafts):
    """transformers' steps for a draft that follows `tokens`."""
    main = oracle.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    hidden, cached = main.last_hidden_state[:, -1:], dict(main.shared_kv_states)
    window = oracle.config.sliding_window  # Its cache would have dropped the earlier keys.
    cached["sliding_attention"] = [each[:, :, -window:] for each in cached["sliding_attention"]]
    for token in (tokens[-1], *drafts[:-1]):
        embedded = oracle.get_input_embeddings()(torch.tensor([[token]]))
        step = assistant(
            inputs_embeds=torch.cat((embedded, hidden), -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=cached,
        )
        hidden = step.last_hidden_state
        yield step.logits[0, 0]


@pytest.mark.parametrize(("arch", "kernels"), [(GEMMA, "auto"), exhaustive(UNIFIED, "torch")])
def test_an_assistants_logits_equal_transformers_after_any_verdict(pair_of, arch, kernels):
    (model, assistant), steps, draft = pair_of(arch), [], AssistantDrafter.draft

    def noting(self, plan, accepted, hidden):
        (drafts,) = draft(self, plan, accepted, hidden)
        steps.append(([*plan.sequences[0].tokens, *accepted[0]], len(accepted[0]), drafts))
        return [drafts]

    params = greedy(40, temperature=500, seed=11)  # The seed decides more than the logits.
    with mock.patch.object(AssistantDrafter, "draft", noting):
        settings = {"kernels": kernels, "max_num_batched_tokens": 23}
        _, logits = draft_logits(model, drafting(assistant), params, **settings)
    oracles = load_oracle(model), AutoModelForCausalLM.from_pretrained(assistant)
    expected = [
        each
        for tokens, _, drafts in steps
        if drafts
        for each in expected_logits(*oracles, tokens, drafts)
    ]
    torch.testing.assert_close(logits, torch.stack(expected), atol=1e-3, rtol=0)
    assert {count for _, count, drafts in steps[4:] if drafts} == {1, 2, 3}


@pytest.mark.parametrize(("arch", "precision"), [(UNIFIED, "w8a8"), exhaustive(GEMMA, "w4a8")])
def test_the_same_bits_in_any_batch_with_and_without_an_assistant(pair_of, arch, precision):
    (model, assistant), settings = pair_of(arch), PRECISIONS[precision]
    alone = LocalLLM(model, **settings, enable_prefix_caching=False).one_by_one(REQUESTS)
    settings = settings | {"speculative_config": drafting(assistant)}
    assert assert_same_in_one_process(model, REQUESTS, **settings) == alone


@pytest.mark.parametrize(
    ("arch", "layout"),
    [pytest.param(UNIFIED, "-tp 2", marks=pytest.mark.slow), exhaustive(GEMMA, "-tp 2 -dp 2 -ep")],
)
async def test_only_the_decode_worker_needs_the_assistant(servers, pair_of, arch, layout):
    model, assistant = pair_of(arch)
    speculation = json.dumps(drafting(assistant) | {"method": "mtp"})
    fleet = servers.start("up", model, "--decode-args", f"{layout} -sc '{speculation}'")
    alone = LocalLLM(model, enable_prefix_caching=False).one_by_one(REQUESTS)
    await assert_same_through_the_split(fleet, REQUESTS, alone)
    assert 0 < await fleet.metric(ACCEPTED) < await fleet.metric(DRAFTED)


def test_the_assistant_goes_on_drafting_after_an_update(pair_of, tiny_of):
    (model, assistant), other = pair_of(UNIFIED), tiny_of(UNIFIED, seed=1, **SMALL_VOCABULARY)
    params = greedy(12, temperature=500, seed=11)
    with LocalLLM(model, speculative_config=drafting(assistant)) as llm:
        llm.update_weights_from_disk(other)
        assert llm.answer(PROMPT, params) == LocalLLM(other).answer(PROMPT, params)
        assert llm.metric(ACCEPTED) > 0


def assert_drafts_alike(first, second):
    (tokens, logits), (others, expected) = (
        draft_logits(*each, greedy(5)) for each in (first, second)
    )
    assert tokens == others
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_an_assistant_in_gguf_drafts_as_its_checkpoint_does(tmp_path):
    model, folder = TinyModel.of(GEMMA), make_assistant(GEMMA, tmp_path / "source", VOCABULARY)
    own, tensors = gguf_windowed.assistant_file(
        load_file(folder / "model.safetensors"), read_json(folder / "config.json")
    )
    name = "gemma4-assistant"
    metadata = {key.replace("gemma4.", f"{name}."): each for key, each in model.metadata.items()}
    metadata |= {f"{name}.{key}": each for key, each in own.items()}
    file = write_file(tmp_path / "mtp-a.gguf", metadata | {"general.architecture": name}, tensors)
    main = model.write(tmp_path / "a.gguf")
    assert_drafts_alike((main, drafting(file)), (main, drafting(folder)))


@pytest.mark.parametrize(
    "arch", ["deepseek_v4", *map(exhaustive, ("deepseek_v32", "glm4_moe", "qwen3_5_moe_text"))]
)
def test_an_mtp_layer_in_a_file_of_its_own_drafts_as_the_checkpoints_does(tmp_path, arch):
    model = TinyModel.of(arch)
    layers, name = model.config["num_hidden_layers"], model.metadata["general.architecture"]
    if arch == "deepseek_v4":
        tensors = gguf_windowed.v4_mtp(model.weights, layers)
    else:
        own = [key for key in model.tensors if key.startswith(f"blk.{layers}.")]
        tensors = {key: model.tensors.pop(key) for key in own}
    counts = {f"{name}.block_count": layers + 1, f"{name}.nextn_predict_layers": 1}
    file = write_file(tmp_path / "mtp-a.gguf", model.metadata | counts, tensors)
    model.metadata |= {f"{name}.block_count": layers, f"{name}.nextn_predict_layers": None}
    assert_drafts_alike(
        (model.write(tmp_path / "a.gguf"), drafting(file)),
        (
            model.write_checkpoint(tmp_path / "source"),
            {"method": "mtp", "num_speculative_tokens": 2},
        ),
    )


def test_what_cannot_draft_for_a_model_is_refused_by_name(pair_of, tiny, tmp_path):
    model, assistant = pair_of(UNIFIED)
    for main, draft, cause in [
        (model, None, "no MTP layer. Name Gemma 4's assistant"),
        (assistant, None, "Gemma 4's assistant, which only drafts"),
        (tiny, assistant, "model: An assistant drafts only for Gemma 4"),
        (model, tiny, "model: A granitemoe model cannot draft"),
        (model, str(tmp_path / "absent"), "model: The model folder .* does not exist"),
        (
            *pair_of(UNIFIED, backbone_hidden_size=64),
            "model: .* is 64, but the main model's is 128",
        ),
        (*pair_of(UNIFIED, num_key_value_heads=2), "model: .* layer 0 does not fit"),
    ]:
        with pytest.raises(SetupError, match=cause):
            ModelPlan(ModelOptions(main, mtp=True, draft_model=draft))
    with pytest.raises(SetupError, match="heads"):  # The model has 8, and the assistant 4.
        rank = RankInfo(ParallelLayout(tp=8, etp=8))
        ModelPlan(ModelOptions(model, mtp=True, draft_model=assistant), rank)
    for given in ({"method": "ngram", "model": assistant}, {"method": "mtp", "revision": "main"}):
        with pytest.raises(SetupError, match=r"belongs to mtp|needs a model"):
            options_of(model, {"speculative_config": given})
