"""A step of several passes changes speed and nothing else."""

import asyncio
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from baton import SamplingParams
from baton.sampling_params import StructuredOutputsParams
from baton.shared.engine import multi_step
from baton.shared.engine.multi_step import STEP_SECONDS, MultiStep
from baton.shared.engine.plan import SequenceResult
from baton.shared.ops.native.recording import Recording
from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.sameness import SMALL_VOCABULARY, sixteen_requests
from tests.support.servers import wait_for

PROMPT = random_tokens(20)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


@pytest.fixture(autouse=True)
def any_pass_is_quick(monkeypatch):
    monkeypatch.setattr(multi_step, "STEP_SECONDS", 3600)


def stepping(model, **settings):
    """An engine, and a list that gets the number of tokens of each step's first sequence."""
    llm = LocalLLM(model, **{"num_scheduler_steps": 8} | settings)
    steps, run = [], llm.engine.executor.run

    def record(plans):
        results, switches = run(plans)
        steps.append(len(results[0][0].sampled))
        return results, switches

    llm.engine.executor.run = record
    return llm, steps


@pytest.mark.parametrize("arch", ["deepseek_v32", "gpt_oss", "deepseek_v4"])
def test_the_same_bits_with_every_kind_of_cache_and_from_the_blocks_that_passes_filled(
    tiny_of, arch
):
    model, requests = tiny_of(arch, **SMALL_VOCABULARY), sixteen_requests(100, 50)[:6]
    requests[0] = requests[0][0], replace(requests[0][1], max_tokens=200)
    plain, (llm, steps) = LocalLLM(model, enable_prefix_caching=False), stepping(model)
    answers = plain.answers(requests)
    assert llm.answers(requests) == answers
    assert steps.count(8) > 20
    longer = requests[0][0] + [each.token for each in answers[0]], greedy(9)
    assert llm.answer(*longer) == plain.answer(*longer)
    assert llm.metric("vllm:prefix_cache_hits_total") > 200


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 4, "num_gpu_blocks_override": 24},
        {"speculative_config": NGRAM},
        {"kernels": "torch"},
    ],
    ids=["full pool", "drafts", "torch"],
)
def test_the_same_tokens_as_with_single_passes(tiny, settings):
    params = greedy(40, temperature=1, seed=3, frequency_penalty=0.5, min_tokens=30)
    requests = [(random_tokens(10 + i), params) for i in range(3)]
    llm, steps = stepping(tiny, **settings)
    assert llm.answers(requests) == LocalLLM(tiny, **settings).answers(requests)
    assert max(steps) > 4
    assert bool(llm.metric("vllm:num_preemptions_total")) == ("block_size" in settings)


def test_the_first_token_goes_alone_and_an_answer_ends_where_it_should(tiny):
    params = greedy(20, temperature=9, seed=1)
    plain, (llm, steps) = LocalLLM(tiny).answer(PROMPT, params), stepping(tiny)
    for length, expected_steps, stops in [
        (20, [1, 8, 8, 3], {}),
        (4, [1, 3], {"stop_token_ids": [plain[3].token]}),
        (4, [1, 8], {"stop": llm.tokenizer.decode([plain[3].token])}),
    ]:
        steps.clear()
        assert llm.answer(PROMPT, replace(params, **stops)) == plain[:length]
        assert steps == expected_steps
    steps.clear()
    assert len(llm.answer([5], params)) == 20 and steps[0] == 1


@pytest.mark.parametrize(
    ("arch", "settings"),
    [("qwen3_5_moe_text", {}), ("deepseek_v32", {"speculative_config": {"method": "mtp"}})],
)
def test_recurrent_layers_and_an_mtp_layer_take_single_passes(tiny_of, arch, settings):
    model = tiny_of(arch, **SMALL_VOCABULARY)
    (llm, steps), request = stepping(model, **settings), ([5, 6], greedy(30))
    assert llm.answer(*request) == LocalLLM(model).answer(*request)
    assert max(steps) <= 2


def test_a_grammar_is_asked_before_every_token(tiny):
    llm, steps = stepping(tiny)
    digits = SamplingParams(max_tokens=9, structured_outputs=StructuredOutputsParams(regex=r"\d+"))
    (output,) = llm.generate(PROMPT, replace(digits, min_tokens=9), use_tqdm=False)
    assert output.outputs[0].text.isdigit() and steps == [1] * 9


def test_a_new_request_waits_for_one_pass_only(tiny, monkeypatch):
    llm, steps = stepping(tiny)
    newcomer, play = threading.Thread(target=llm.generate, args=[[7], greedy(1)]), Recording.play

    def play_and_let_it_arrive(recording, batch):
        if batch.positions[0] == len(PROMPT) + 2:
            newcomer.start()
            wait_for(lambda: llm.engine.waiting)
            llm.on_its_loop(lambda _: asyncio.sleep(0))
        return play(recording, batch)

    monkeypatch.setattr(Recording, "play", play_and_let_it_arrive)
    llm.generate(PROMPT, greedy(20), use_tqdm=False)
    newcomer.join()
    assert steps[:2] == [1, 3]


def test_a_step_keeps_to_its_time_and_grows_slowly_after_a_draft(monkeypatch):
    monkeypatch.undo()
    steps = MultiStep(8)

    def after(pass_seconds, drafts=()):
        plan = SimpleNamespace(sequences=[SimpleNamespace(drafts=[])])
        result = SequenceResult([None] * steps.passes, drafts, [])
        steps.note(plan, [result], steps.passes * pass_seconds)
        return steps.passes

    assert [after(STEP_SECONDS / n) for n in (0.1, 1.9, 3.5, 3.5, 100)] == [1, 1, 3, 3, 8]
    assert after(1e-6, drafts=[5]) == 1
    assert [after(1e-6) for _ in range(12)] == [1] * 7 + [2, 2, 3, 3, 4]
