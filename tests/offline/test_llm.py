"""`baton.LLM`: vLLM's interface, and the answers of a server."""

import functools
import io
import json
import re

import numpy as np
import pytest
import torch
from tqdm import tqdm

from baton import LLM, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from tests.support.engines import greedy
from tests.support.models import random_tokens
from tests.support.oracle import expected_logprobs, load_oracle
from tests.support.servers import CHAT, COMPLETIONS

TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
STYLES = [
    {"temperature": 0},
    {"seed": 3, "n": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.001, "presence_penalty": 0.5},
    {"seed": 4, "repetition_penalty": 1.4, "frequency_penalty": 1, "logit_bias": {7: 9.5}},
    {"seed": 5, "stop": ["e"], "include_stop_str_in_output": True, "min_tokens": 2},
    {"seed": 6, "logit_bias": {9: 100}, "stop_token_ids": [9]},
]


def assert_same_choices(output, reply, logprobs_of):
    assert len(output.outputs) == len(reply["choices"])
    for answer, choice in zip(output.outputs, reply["choices"], strict=True):
        assert answer.text == choice.get("text", choice.get("message", {}).get("content"))
        assert (answer.index, answer.token_ids) == (choice["index"], choice["token_ids"])
        assert answer.finish_reason == choice["finish_reason"]
        assert answer.stop_reason == choice["stop_reason"]
        chosen = [row[t].logprob for t, row in zip(answer.token_ids, answer.logprobs, strict=True)]
        assert chosen == logprobs_of(choice["logprobs"])
        assert answer.cumulative_logprob == sum(chosen)
        assert output.prompt_token_ids == choice["prompt_token_ids"]


@pytest.mark.parametrize("style", STYLES)
async def test_generate_gives_the_bits_of_the_served_split(llm, tiny_fleet, style):
    prompts = ["Once upon a time", random_tokens(200)]
    fields = {"max_tokens": 12, "logprobs": 2, "prompt_logprobs": 1} | style
    received = await tiny_fleet.metric("baton:kv_received_tokens_total")
    for prompt, output in zip(
        prompts, llm.generate(prompts, SamplingParams(**fields)), strict=True
    ):
        body = fields | {"prompt": prompt, "return_token_ids": True}
        reply = await tiny_fleet.ok(COMPLETIONS, body)
        assert_same_choices(output, reply, lambda logprobs: logprobs["token_logprobs"])
        served = reply["choices"][0]["prompt_logprobs"]
        assert output.prompt_logprobs[0] is served[0] is None
        for ours, theirs in zip(output.prompt_logprobs[1:], served[1:], strict=True):
            assert {str(token): (each.logprob, each.rank) for token, each in ours.items()} == {
                token: (each["logprob"], each["rank"]) for token, each in theirs.items()
            }
    assert await tiny_fleet.metric("baton:kv_received_tokens_total") > received


async def test_chat_gives_the_bits_of_the_served_split(llm, tiny_fleet):
    fields = {"max_tokens": 8, "seed": 1, "n": 2}
    (output,) = llm.chat(TALK, SamplingParams(logprobs=0, **fields))
    body = fields | {"messages": TALK, "logprobs": True, "return_token_ids": True}
    reply = await tiny_fleet.ok(CHAT, body)
    assert_same_choices(output, reply, lambda rows: [row["logprob"] for row in rows["content"]])
    assert output.prompt == llm.get_tokenizer().apply_chat_template(
        TALK, tokenize=False, add_generation_prompt=True
    )


def test_chat_takes_several_conversations_and_a_template(llm):
    template = "{% for m in messages %}{{ m.content }}{{ mark }}{% endfor %}"
    options = {"chat_template": template, "chat_template_kwargs": {"mark": "|"}}
    outputs = llm.chat([TALK, TALK[1:]], greedy(1), **options)
    assert [output.prompt for output in outputs] == ["Be brief.|Why?|", "Why?|"]


def test_every_form_of_a_prompt_means_the_same(llm):
    text = "Hello, my name is"
    tokens = llm.get_tokenizer().encode(text)
    forms = [text, TextPrompt(prompt=text), tokens, TokensPrompt(prompt_token_ids=tokens)]
    forms += [np.array(tokens), torch.tensor(tokens), {"prompt_token_ids": np.array(tokens)}]
    alone = [llm.generate(form, greedy(4))[0] for form in forms]
    for outputs in (alone, llm.generate(forms, greedy(4))):
        assert [output.outputs for output in outputs] == [alone[0].outputs] * len(forms)
        assert [output.prompt for output in outputs[:4]] == [text, text, None, None]
    assert llm.generate([]) == []


def test_outputs_keep_their_order_and_their_own_parameters(llm):
    lengths = [9, 1, 5]
    outputs = llm.generate(["a", "b", "c"], [greedy(length) for length in lengths])
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths
    ids = [int(output.request_id) for output in outputs]
    assert ids == [ids[0], ids[0] + 1, ids[0] + 2]
    (plain,) = llm.generate("a")[0].outputs
    assert (len(plain.token_ids), plain.logprobs, plain.cumulative_logprob) == (16, None, None)
    (long,) = llm.generate([5] * 390, greedy(None))[0].outputs
    assert (len(long.token_ids), long.finish_reason) == (10, "length")


def test_a_seed_of_minus_one_is_no_seed(llm):
    first, second = llm.generate(["a", "a"], SamplingParams(seed=-1, temperature=100))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_ranks_of_logprobs_are_those_of_transformers(llm, tiny):
    prompt = random_tokens(5)
    (answer,) = llm.generate(prompt, SamplingParams(max_tokens=4, logprobs=2, seed=0))[0].outputs
    expected = expected_logprobs(load_oracle(tiny), prompt, answer.token_ids)
    for token, row, logprobs in zip(answer.token_ids, answer.logprobs, expected, strict=True):
        assert set(row) == {token, *logprobs.topk(2).indices.tolist()}
        for each, got in row.items():
            bounds = [1 + (logprobs > logprobs[each] + error).sum() for error in (1e-4, -1e-4)]
            assert bounds[0] <= got.rank < bounds[1]


def test_structured_outputs_constrain_the_answer(llm):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shapes = [{"choice": ["yes", "no"]}, {"regex": "[0-9]{3}"}]
    shapes += [{"json": schema | {"additionalProperties": False}}]
    params = [
        SamplingParams(max_tokens=30, structured_outputs=StructuredOutputsParams(**shape))
        for shape in shapes
    ]
    choice, digits, value = (each.outputs[0].text for each in llm.generate(["a"] * 3, params))
    assert choice in ("yes", "no")
    assert re.fullmatch("[0-9]{3}", digits)
    assert json.loads(value) in ({"ok": True}, {"ok": False})


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(["a", "b"], greedy(2), use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], greedy(2))
    assert re.search(r"Processed prompts: 100%.*2/2.*est\. speed input", capsys.readouterr().err)
    llm.generate("a", greedy(2), use_tqdm=functools.partial(tqdm, file=(own := io.StringIO())))
    assert "1/1" in own.getvalue()


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", ""], greedy(1), "Prompt 1: prompt must not be empty"),
        (["a", [5] * 400], greedy(1), "Prompt 1: .*maximum context length is 400"),
        ([[10**6]], greedy(1), "token id 1000000"),
        ("a", SamplingParams(temperature=-1), "temperature"),
        ("a", SamplingParams(temperature=float("nan")), "temperature"),
        ("a", SamplingParams(max_tokens=0), "max_tokens"),
        ("a", SamplingParams(bad_words=[" "]), "bad_words holds a word that is empty"),
        ("a", SamplingParams(stop="x", detokenize=False), "detokenize"),
        ({"prompt": "a", "multi_modal_data": {}}, None, "multi_modal_data"),
        (["a", "b"], [greedy(1)], "2 prompts, but 1 sampling_params"),
    ],
)
def test_a_bad_call_runs_nothing_and_harms_nothing(llm, prompts, params, message):
    before = llm.metric("vllm:generation_tokens_total")
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)
    assert llm.metric("vllm:generation_tokens_total") == before
    assert len(llm.answer("a", greedy(3))) == 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tensor_paralel_size": 2}, TypeError, "tensor_paralel_size"),
        ({"dtype": "int4"}, ValueError, "dtype"),
        ({"max_model_len": 10**9}, ValueError, "max-model-len"),
        ({"enable_lora": True}, ValueError, "enable_lora is not supported. Baton has no LoRA"),
        ({"tool_server": "secret"}, ValueError, "^tool_server is not supported(?!.*secret).*plug"),
        ({"kv_cache_dtype": "fp8"}, ValueError, "kv_cache_dtype"),
        ({"tensor_parallel_size": 5}, ValueError, "5"),
        ({"kv_transfer_config": {"kv_role": "kv_both"}}, ValueError, "baton serve"),
    ],
)
def test_a_wrong_engine_argument_raises(tiny, arguments, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny, **arguments)


@pytest.mark.parametrize("min_tokens", [0, 50])
def test_max_tokens_is_cut_to_the_room_in_the_context(llm, min_tokens):
    (output,) = llm.generate([5] * 397, greedy(10_000, min_tokens=min_tokens), use_tqdm=False)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")


def test_chat_goes_on_with_its_last_message(llm):
    begun = [*TALK, {"role": "assistant", "content": "Because"}]
    for template in (None, "{% for m in messages %}{{ m.content }}.{% endfor %}"):
        options = {"continue_final_message": True, "chat_template": template}
        assert llm.chat(begun, greedy(1), False, **options)[0].prompt.endswith("Because")


def test_a_list_of_numpy_integers_is_one_prompt(llm):
    (output,) = llm.generate(list(np.array([5, 6, 7])), greedy(1), use_tqdm=False)
    assert output.prompt_token_ids == [5, 6, 7]


def test_the_tokenizer_is_one_copy_whose_settings_change_no_answer(llm):
    assert llm.get_tokenizer() is llm.get_tokenizer()
    tokens = llm.get_tokenizer().encode("one two three")
    assert llm.get_tokenizer().encode("one two three", truncation=True, max_length=1) != tokens
    assert llm.generate("one two three", greedy(1), use_tqdm=False)[0].prompt_token_ids == tokens


@pytest.mark.parametrize(
    ("method", "name", "default", "other"),
    [
        ("generate", "lora_request", None, object()),
        ("generate", "tokenization_kwargs", None, {"truncation": True}),
        ("chat", "lora_request", None, object()),
        ("chat", "chat_template_content_format", "auto", "string"),
    ],
)
def test_an_argument_that_baton_lacks_takes_only_its_default(llm, method, name, default, other):
    given = TALK if method == "chat" else "a"
    call = functools.partial(getattr(llm, method), given, greedy(1), use_tqdm=False)
    assert len(call(**{name: default})) == 1
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        call(**{name: other})
