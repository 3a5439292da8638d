"""Batches, prompt logprobs and grammars give the same answer in every deployment."""

import json
import re
import shutil

import pytest
import torch

from tests.support.models import random_tokens
from tests.support.oracle import expected_logprobs, load_oracle
from tests.support.proxy import router_over_cuts
from tests.support.schemas import few, record, whole
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, Client

COMPUTED = "baton:prefill_computed_tokens_total"
THINKING = ["--reasoning-parser", "qwen3", "--chat-template", "{{messages[0].content}}<think>"]
SPECULATION = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
SAMPLED = {"temperature": 1, "seed": 3, "n": 2, "return_token_ids": True}
QUESTION = [{"role": "user", "content": "Hi"}]
# A random model would never end its reasoning, so the tokens of </think> get a push.
END_THINK = {
    "logit_bias": dict.fromkeys((9617, 17400, 46), 80),
    "temperature": 5,
    "max_tokens": 400,
}
ROWS = few(record(a={"enum": ["left", "right"]}, b=whole(0, 1)), 6) | {"minItems": 6}
TOOL = {"type": "function", "function": {"name": "f", "parameters": record(rows=ROWS)}}
NESTED = 'root ::= list{6}\nlist ::= "(" ([ab] | "[" list "]") ")"'
FEW_WORDS = {"allowed_token_ids": [253, 278, 265], "bad_words": ["a a", "b c"]}  # " a", " b", " c"
REQUESTS = {
    "batch": (COMPLETIONS, {"prompt": [[5] * 40, "Hello", [7]], "echo": True, "logprobs": 1}),
    "schema": (COMPLETIONS, {"prompt": [5, 6], "guided_json": ROWS, "max_tokens": 200}),
    "regex": (COMPLETIONS, {"prompt": [5], "guided_regex": "([ab]🦜){9}", "max_tokens": 99}),
    "ebnf": (COMPLETIONS, {"prompt": [5], "guided_grammar": NESTED, "max_tokens": 99}),
    "words": (COMPLETIONS, {"prompt": [5], "max_tokens": 99} | FEW_WORDS),
    "budget": (
        CHAT,
        {"messages": QUESTION, "thinking_token_budget": 40, "max_tokens": 70} | FEW_WORDS,
    ),
    "tools": (CHAT, {"messages": QUESTION, "tools": [TOOL], "tool_choice": "required"} | END_THINK),
}


@pytest.fixture(scope="module")
def alone(module_servers, tiny):
    return module_servers.worker(tiny, "kv_both", *THINKING)


@pytest.fixture(scope="module")
def fleet(module_servers, tiny):
    """Short chunks, other blocks, two ranks and speculation."""
    decode = f"-tp 2 --block-size 7 --speculative-config '{json.dumps(SPECULATION)}'"
    roles = "--prefill-args", "--max-num-batched-tokens 24", "--decode-args", decode
    return module_servers.start("up", tiny, *THINKING, *roles)


async def streamed(server, path, body):
    """Each choice's chunks, without the ids of calls."""
    chunks = await server.stream(path, SAMPLED | body)
    assert "error" not in chunks[-1], chunks[-1]
    choices = sorted((c for chunk in chunks for c in chunk["choices"]), key=lambda c: c["index"])
    return json.loads(json.dumps(choices).replace(chunks[0]["id"].partition("-")[2][:16], ""))


@pytest.mark.parametrize("name", REQUESTS)
async def test_the_split_and_speculation_change_nothing(alone, fleet, name):
    drafts = "vllm:spec_decode_num_accepted_tokens_total"
    before = await fleet.metric(drafts)
    expected = await streamed(alone, *REQUESTS[name])
    assert await streamed(fleet, *REQUESTS[name]) == expected
    assert name != "tools" or any("tool_calls" in chunk["delta"] for chunk in expected)
    assert name == "batch" or await fleet.metric(drafts) > before
    assert await fleet.metric("baton:kv_transfer_failures_total") == 0
    await fleet.until_empty()


async def test_failover_changes_nothing(servers, alone):
    async with router_over_cuts(servers, alone, lambda: 9000) as router:
        for request in REQUESTS.values():
            before = await router.metric("baton:failovers_total")
            assert await streamed(router, *request) == await streamed(alone, *request)
            assert await router.metric("baton:failovers_total") > before


async def test_reasoning_comes_apart_and_the_grammar_follows_it(alone):
    body = {"messages": QUESTION, "structured_outputs": {"choice": ["yes", "no"]}} | END_THINK
    body = SAMPLED | body
    for choice in (choices := (await alone.ok(CHAT, body))["choices"]):
        message = choice["message"]
        assert message["content"] in ("yes", "no")
        assert message.get("reasoning") == message.get("reasoning_content")
        assert "</think>" not in message.get("reasoning", "")
    assert any("reasoning" in choice["message"] for choice in choices)
    hidden = await alone.ok(CHAT, body | {"include_reasoning": False})
    assert all(set(choice["message"]) == {"role", "content"} for choice in hidden["choices"])


@pytest.mark.parametrize(
    "grammar", [NESTED, 'start: list~6\nlist: "(" (/[ab]/ | "[" list "]") ")"']
)
async def test_an_answer_follows_a_grammar_after_its_reasoning(alone, grammar):
    body = {"messages": QUESTION, "structured_outputs": {"grammar": grammar}} | END_THINK
    for choice in (await alone.ok(CHAT, SAMPLED | body))["choices"]:
        text = choice["message"]["content"]
        while (flatter := re.sub(r"\[\([ab]\)\]", "a", text)) != text:
            text = flatter
        assert re.fullmatch(r"(\([ab]\)){6}", text)


@pytest.mark.parametrize("budget", [0, 1, 9])
async def test_a_budget_closes_the_reasoning_and_the_grammar_follows(alone, budget):
    body = {"messages": QUESTION, "thinking_token_budget": budget, "guided_choice": ["yes", "no"]}
    for choice in (await alone.ok(CHAT, SAMPLED | body))["choices"]:
        assert choice["token_ids"][budget : budget + 3] == [9617, 17400, 46]
        assert choice["message"]["content"] in ("yes", "no")
    thinking = {"type": "enabled", "budget_tokens": budget}
    body = {"messages": QUESTION, "thinking": thinking, "max_tokens": 20, "temperature": 0}
    reply = await alone.ok("/v1/messages", body)
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] == budget
    assert reply["content"][-1]["type"] == "text"


async def test_a_regex_holds_even_against_min_tokens(alone):
    body = {"prompt": [5], "guided_regex": r"\d{3}/[\"\n]", "min_tokens": 15} | SAMPLED
    for choice in (await alone.ok(COMPLETIONS, body))["choices"]:
        assert re.fullmatch(body["guided_regex"], choice["text"])
        assert choice["finish_reason"] == "stop"


async def test_a_batch_answers_as_its_prompts_do_alone(fleet):
    prompts = [random_tokens(50), "Hello", [9]]
    batch = await fleet.complete(prompts, **SAMPLED)
    single = [choice for prompt in prompts for choice in await fleet.choices(prompt, **SAMPLED)]
    assert batch["choices"] == [choice | {"index": at} for at, choice in enumerate(single)]
    assert (batch["usage"]["prompt_tokens"], batch["usage"]["completion_tokens"]) == (52, 6 * 16)


async def test_prompt_logprobs_match_transformers_and_prefill_computes_them_once(servers, tiny):
    fleet, prompt = servers.start("up", tiny, "--dtype", "float32"), random_tokens(600)
    expected = expected_logprobs(load_oracle(tiny), prompt[:1], prompt[1:])
    own = expected.gather(1, torch.tensor(prompt[1:])[:, None])
    for round_number in (1, 2):  # The second finds the prompt cached, but not its logprobs.
        reply = await fleet.complete(prompt, echo=True, prompt_logprobs=1, max_tokens=0)
        (choice,) = reply["choices"]
        first, *logprobs = choice["logprobs"]["token_logprobs"]
        torch.testing.assert_close(torch.tensor(logprobs), own[:, 0], atol=1e-3, rtol=0)
        assert (first, choice["token_ids"], reply["usage"]["completion_tokens"]) == (None, [], 0)
        assert await fleet.worker("prefill").metric(COMPUTED) == 600 * round_number
        assert await fleet.worker("decode").metric(COMPUTED) == round_number
    entries = choice["prompt_logprobs"][1:]
    ranks = [entry[str(token)]["rank"] for entry, token in zip(entries, prompt[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(ranks), (expected > own).sum(1) + 1, atol=3, rtol=0)
    assert [int(list(entry)[-1]) for entry in entries] == expected.argmax(1).tolist()


@pytest.mark.parametrize("lease_is_lost", [False, True])
async def test_an_outside_proxy_hands_over_a_batch_with_its_logprobs(fleet, alone, lease_is_lost):
    prefill, decode = fleet.worker("prefill"), Client(alone.url)
    body = GREEDY | {"prompt": [random_tokens(40, seed) for seed in range(2)], "echo": True, "n": 2}
    order = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    ticket = (await prefill.ok(COMPLETIONS, body | order))["kv_transfer_params"]
    if lease_is_lost:
        await prefill.call(f"/leases/{ticket['lease']}", method="DELETE")
    before = await decode.metric("baton:kv_transfer_failures_total")
    reply = await decode.ok(COMPLETIONS, body | {"kv_transfer_params": ticket})
    assert await decode.metric("baton:kv_transfer_failures_total") - before == lease_is_lost
    assert reply["choices"] == (await decode.ok(COMPLETIONS, body))["choices"]
    await prefill.until_empty()


async def test_the_checkpoints_generation_config_gives_the_defaults(servers, tiny, alone, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = {"temperature": 0.5, "top_k": 5, "repetition_penalty": 1.5, "max_new_tokens": 7}
    (folder / "generation_config.json").write_text(json.dumps(config))
    worker = servers.start("serve", folder, *THINKING, "--override-generation-config.top_k=9")
    ask = {"messages": QUESTION, "seed": 1, "return_token_ids": True}
    for given in ({}, {"temperature": 2, "max_tokens": 20}):
        spelled_out = config | {"top_k": 9, "max_tokens": 7} | given
        expected = await alone.ok(CHAT, ask | spelled_out)
        assert (await worker.ok(CHAT, ask | given))["choices"] == expected["choices"]


CHAIN = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(20_000)} | {"a20000": {}}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("guided_json", {"$ref": "#/$defs/a0", "$defs": CHAIN}),
        ("guided_regex", "a?" * 100_000),
        ("guided_regex", "((a{1000}){1000}){1000}"),
    ],
    ids=["overflows the stack", "slow to compile", "slow for each token"],
)
async def test_a_hostile_grammar_is_refused_and_the_worker_lives(alone, field, value):
    status, reply = await alone.call(COMPLETIONS, {"prompt": [5], field: value, "n": 100})
    assert (status, reply["error"]["param"]) == (400, field)
    await alone.until_empty()
