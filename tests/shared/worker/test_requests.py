"""Requests, good and bad, through the router to real workers with a real model."""

import asyncio
import io
import json
import math

import openai
import pytest

from baton.shared.dialects.logprobs import LogprobFormats
from baton.shared.dialects.openai_reply import server_sent_event
from tests.support.models import SMOL
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, strict_json

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one two three four five six, one two three four five six, one two"


@pytest.fixture(scope="module")
def fleet(module_servers):
    return module_servers.start("up", SMOL, "--max-model-len", 512)


async def whole_and_pieces(fleet, prompt, **fields):
    (choice,) = await fleet.choices(prompt, **fields)
    chunks = await fleet.stream(COMPLETIONS, GREEDY | {"prompt": prompt} | fields)
    pieces = [chunk["choices"][0]["text"] for chunk in chunks]
    assert "".join(pieces) == choice["text"]
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    return choice, pieces


async def test_the_openai_client_works(fleet):
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="none") as client:
        assert [model.id async for model in client.models.list()] == [SMOL]
        ask = {"model": SMOL, "messages": QUESTION, "temperature": 0}
        reply = await client.chat.completions.create(**ask, logprobs=True, top_logprobs=3)
        (choice,) = reply.choices
        assert "Paris" in choice.message.content
        assert choice.finish_reason == "stop"
        assert all(
            token.top_logprobs[0].logprob == token.logprob for token in choice.logprobs.content
        )

        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = [c async for c in await client.chat.completions.create(**ask, **options)]
        assert chunks[0].choices[0].delta.role == "assistant"
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
        assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)
        assert last.usage.prompt_tokens_details.cached_tokens == 32
        with pytest.raises(openai.NotFoundError, match="gpt-4"):
            await client.chat.completions.create(model="gpt-4", messages=QUESTION)


@pytest.mark.parametrize("unit", ["🚀", "漢"])
async def test_characters_that_span_tokens_are_streamed_whole(fleet, unit):
    choice, pieces = await whole_and_pieces(fleet, unit * 20, max_tokens=30)
    assert choice["text"].startswith(unit * 3)
    assert "" in pieces
    assert "�" not in "".join(pieces[:-1])


async def test_no_part_of_a_stop_that_spans_tokens_leaks(fleet):
    choice, _ = await whole_and_pieces(fleet, COUNTING, stop=["ur five s"])
    assert (choice["text"], choice["finish_reason"]) == (" three fo", "stop")
    assert choice["stop_reason"] == "ur five s"
    choice, _ = await whole_and_pieces(
        fleet, COUNTING, stop="ur fi", include_stop_str_in_output=True
    )
    assert choice["text"] == " three four fi"


@pytest.mark.parametrize(
    ("max_tokens", "text"), [(3, " three four five"), (4, " three four five six")]
)
async def test_a_false_start_of_a_stop_is_released(fleet, max_tokens, text):
    choice, pieces = await whole_and_pieces(
        fleet, COUNTING, stop="four five ten", max_tokens=max_tokens
    )
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert pieces[1] == " "


async def test_min_tokens_holds_back_the_end(fleet):
    ask = {"messages": QUESTION, "temperature": 0, "max_tokens": 30}
    assert (await fleet.ok(CHAT, ask))["usage"]["completion_tokens"] < 20
    assert (await fleet.ok(CHAT, ask | {"min_tokens": 20}))["usage"]["completion_tokens"] > 20


async def test_null_parts_and_the_developer_role_are_accepted(fleet):
    optional = "model n seed stop top_p top_k stream stream_options logprobs top_logprobs user"
    optional += " logit_bias tools response_format max_completion_tokens presence_penalty"
    ask = {"temperature": 0, "max_tokens": 5}
    plain = [{"role": "system", "content": "Be brief."}, *QUESTION]
    parts = [{"type": "text", "text": QUESTION[0]["content"]}]
    fancy = [
        {"role": "developer", "content": "Be brief.", "name": None},
        {"role": "user", "content": parts},
    ]
    expected = await fleet.ok(CHAT, ask | {"messages": plain, "return_token_ids": True})
    body = ask | {"messages": fancy, "return_token_ids": True} | dict.fromkeys(optional.split())
    assert (await fleet.ok(CHAT, body))["choices"] == expected["choices"]


async def test_a_vanishing_temperature_is_greedy(fleet):
    assert await fleet.choices("Hello", temperature=1e-30) == await fleet.choices("Hello")


@pytest.mark.parametrize("seed", [-1, 2**63 + 5, 2**80])
async def test_any_integer_is_a_seed(fleet, seed):
    first, again = [await fleet.choices("Hello", temperature=1.5, seed=seed) for _ in range(2)]
    assert first == again != await fleet.choices("Hello", temperature=1.5, seed=1)


async def test_requests_without_a_seed_differ(fleet):
    assert await fleet.choices("Hello", temperature=2) != await fleet.choices(
        "Hello", temperature=2
    )


def test_a_logprob_of_minus_infinity_is_valid_json():
    row, shapes = [(1, -math.inf), (2, math.nan)], LogprobFormats(lambda token: bytes([96 + token]))
    event = server_sent_event(shapes.for_completion([1], [row], [0]))
    logprobs = strict_json(event.removeprefix(b"data: "))
    assert logprobs["top_logprobs"] == [{"a": -9999, "b": -9999}]


async def test_a_bad_word_does_not_come_and_only_allowed_tokens_do(fleet):
    async def text(**fields):
        return (await fleet.choices(COUNTING, max_tokens=4, **fields))[0]["text"]

    assert await text() == " three four five six"
    assert "three" not in await text(bad_words=["three"])
    avoided = await text(bad_words=["four five"])
    assert avoided.startswith(" three four") and "four five" not in avoided
    allowed = (await fleet.ok("/tokenize", {"prompt": " six cats"}))["tokens"]
    assert set((await text(allowed_token_ids=allowed)).split()) <= {"six", "cats"}


async def test_a_prompt_is_truncated_from_either_side(fleet):
    async def kept(prompt, **fields):
        (choice,) = await fleet.choices(prompt, echo=True, max_tokens=12, **fields)
        return choice["prompt_token_ids"], choice["text"]

    assert await kept(COUNTING, truncate_prompt_tokens=2) == await kept(" one two")
    right = {"truncate_prompt_tokens": 2, "truncation_side": "right"}
    assert await kept(COUNTING, **right) == await kept("one two")
    assert await kept(COUNTING, truncate_prompt_tokens=99) == await kept(COUNTING)
    tokens, _ = await kept("a " * 5000 + COUNTING, truncate_prompt_tokens=-1, logprobs=None)
    counted = await fleet.ok("/tokenize", {"prompt": COUNTING, "truncate_prompt_tokens": 3})
    assert (len(tokens), tokens[-3:]) == (500, counted["tokens"])


async def test_logprobs_name_tokens_by_their_ids_if_asked(fleet):
    fields = {"return_tokens_as_token_ids": True, "max_tokens": 2}
    (choice,) = await fleet.choices("Hi", **fields)
    assert choice["logprobs"]["tokens"] == [f"token_id:{each}" for each in choice["token_ids"]]
    reply = await fleet.ok(CHAT, GREEDY | fields | {"messages": QUESTION, "logprobs": True})
    (choice,) = reply["choices"]
    first = choice["logprobs"]["content"][0]
    assert first["token"] == f"token_id:{choice['token_ids'][0]}"
    assert choice["message"]["content"].startswith(bytes(first["bytes"]).decode())


async def test_a_chat_goes_on_with_its_last_message(fleet):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    body = {"messages": begun, "continue_final_message": True, "temperature": 0, "max_tokens": 1}
    assert (await fleet.ok(CHAT, body))["choices"][0]["message"]["content"] == " Paris"


async def test_a_model_and_its_tokenizer_are_described(fleet):
    listed = await fleet.ok("/v1/models")
    assert (await fleet.ok(f"/v1/models/{SMOL}"), listed["models"]) == (listed["data"][0], [])
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="none") as client:
        assert (await client.models.retrieve(SMOL)).id == SMOL
        for name in ("other", "../../metrics", f"{SMOL}?"):
            with pytest.raises(openai.NotFoundError, match="does not exist"):
                await client.models.retrieve(name)
    described = await fleet.ok("/tokenizer_info")
    assert (described["eos_token"], described["add_bos_token"]) == ("<|im_end|>", False)
    assert "<|im_start|>" in described["chat_template"]


BAD = [
    ('"prompt": [49152]', "prompt"),
    ('"prompt": [-1]', "prompt"),
    (f'"prompt": [{2**70}]', "prompt"),
    ('"prompt": [true]', "prompt"),
    ('"prompt": ""', "prompt"),
    ('"prompt": []', "prompt"),
    ('"prompt": [[]]', "prompt"),
    ('"prompt": null', "prompt"),
    ('"prompt": ["a", 5]', "prompt"),
    ('"prompt": ["a", ""]', "prompt"),
    (f'"prompt": {json.dumps(["a"] * 9)}, "n": 128', "prompt"),
    ('"prompt": "\\ud800"', "prompt"),
    ('"stop": ["\\udfff"]', "stop"),
    ('"temperature": NaN', "temperature"),
    ('"temperature": 1e400', "temperature"),
    (f'"temperature": 1{"0" * 400}', "temperature"),
    ('"top_p": 0', "top_p"),
    ('"max_tokens": 0', "max_tokens"),
    ('"max_tokens": "5"', "max_tokens"),
    ('"min_tokens": 17', "min_tokens"),
    ('"n": 1000', "n"),
    ('"logprobs": 21', "logprobs"),
    ('"logit_bias": {"49152": 1}', "logit_bias"),
    ('"logit_bias": {"x": 1}', "logit_bias"),
    ('"stop_token_ids": [49152]', "stop_token_ids"),
    ('"allowed_token_ids": [49152]', "allowed_token_ids"),
    ('"allowed_token_ids": []', "allowed_token_ids"),
    ('"allowed_token_ids": [5], "guided_regex": "a"', "allowed_token_ids"),
    ('"bad_words": [""]', "bad_words"),
    ('"thinking_token_budget": 5', "thinking_token_budget"),
    ('"priority": -1', "priority"),
    ('"truncate_prompt_tokens": 0', "truncate_prompt_tokens"),
    ('"truncate_prompt_tokens": -1, "max_tokens": 512', "max_tokens"),
    ('"guided_grammar": "start: missing"', "guided_grammar"),
    ('"best_of": 2', "best_of"),
    ('"tools": [{"function": {"name": "f"}}]', "tools"),
    ('"prompt_logprobs": 21', "prompt_logprobs"),
    (f'"prompt": {[5] * 400}, "n": 128, "echo": true, "logprobs": 20', "echo"),
    ('"response_format": {"type": "json_schema"}', "response_format"),
    ('"guided_json": {"type": "nothing"}', "guided_json"),
    ('"guided_json": {"type": "array", "uniqueItems": true}', "guided_json"),
    ('"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}', "guided_json"),
    ('"guided_json": {"$ref": "file:///etc/hostname"}', "guided_json"),
    ('"guided_json": "{"', "guided_json"),
    ('"guided_regex": "("', "guided_regex"),
    ('"guided_regex": "a", "guided_choice": ["b"]', "guided_choice"),
    ('"guided_regex": "a", "ignore_eos": true', "ignore_eos"),
    ('"structured_outputs": {"choice": []}', "structured_outputs"),
    ('"structured_outputs": {"grammar": "root ::= 1"}', "structured_outputs"),
    (f'"user": {"[" * 200}{"]" * 200}', "user"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=[fields[:24] for fields, _ in BAD])
async def test_bad_input_gets_a_400_that_names_the_field(fleet, fields, param):
    before = await fleet.metric("baton:prefill_computed_tokens_total")
    for server in (fleet, fleet.worker("decode")):
        status, reply = await server.call(COMPLETIONS, data=f'{{"prompt": "Hi", {fields}}}')
        assert (status, reply["error"]["param"]) == (400, param)
        assert param in reply["error"]["message"]
    assert await fleet.metric("baton:prefill_computed_tokens_total") == before


@pytest.mark.parametrize(
    ("data", "status", "word"),
    [
        (b"{", 400, "JSON"),
        (b"\xff\xfe\xfd", 400, "JSON"),
        (b"[]", 400, "object"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "nested"),
        (b'{"prompt": "' + b"a" * (9 << 20) + b'"}', 413, "larger"),
        (b'{"prompt": "' + b"a b " * (1 << 20) + b'"}', 400, "characters of prompt already take"),
    ],
    ids=["cut", "binary", "list", "deep", "huge", "long"],
)
async def test_a_bad_body_is_refused(fleet, data, status, word):
    for server in (fleet, fleet.worker("decode")):
        got, reply = await server.call(COMPLETIONS, data=io.BytesIO(data))
        assert got == status
        assert word in reply["error"]["message"]


@pytest.mark.parametrize(
    "messages",
    [[], [{"role": "robot"}], [{"role": "user", "content": [{"type": "image_url"}]}], "Hi"],
)
async def test_bad_messages_are_refused(fleet, messages):
    status, reply = await fleet.call(CHAT, {"messages": messages})
    assert (status, reply["error"]["param"]) == (400, "messages")


async def test_a_request_above_the_context_gets_both_numbers_before_any_stream(fleet):
    before = await fleet.metric("baton:prefill_computed_tokens_total")
    body = {"prompt": [100] * 500, "max_tokens": 13, "stream": True}
    status, reply = await fleet.call(COMPLETIONS, body)
    assert status == 400
    assert all(number in reply["error"]["message"] for number in ("512", "513", "500", "13"))
    assert await fleet.metric("baton:prefill_computed_tokens_total") == before
    assert (await fleet.complete([100] * 500, max_tokens=12))["usage"]["total_tokens"] == 512


async def test_bad_requests_do_not_harm_a_good_one(fleet):
    expected = await fleet.choices(COUNTING, max_tokens=40)
    bad = (fleet.call(COMPLETIONS, data=f'{{"prompt": "Hi", {fields}}}') for fields, _ in BAD)
    assert (await asyncio.gather(fleet.choices(COUNTING, max_tokens=40), *bad))[0] == expected


async def test_the_small_routes_on_the_router_and_on_workers(fleet):
    for server in (fleet, fleet.worker("prefill"), fleet.worker("decode")):
        tokenized = await server.ok("/tokenize", {"prompt": "Grüße 🦜"})
        assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 512)
        assert await server.ok("/detokenize", {"tokens": tokenized["tokens"]}) == {
            "prompt": "Grüße 🦜"
        }
        chat = await server.ok("/tokenize", {"messages": QUESTION})
        assert "<|im_start|>user" in json.dumps(await server.ok("/detokenize", chat))
        (card,) = (await server.ok("/v1/models"))["data"]
        assert (card["id"], card["root"], card["max_model_len"]) == (SMOL, SMOL, 512)
        assert (await server.ok("/version"))["version"]
        await server.ok("/health")
        status, reply = await server.call("/nowhere")
        assert (status, set(reply["error"])) == (404, {"message", "type", "param", "code"})


async def test_a_request_shows_in_the_metrics(fleet):
    decode = fleet.worker("decode")
    steps = {
        "vllm:prompt_tokens_total": 40,
        "vllm:generation_tokens_total": 5,
        "vllm:prefix_cache_queries_total": 40,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 1,
        "baton:kv_transfer_seconds_count": 1,
    }
    before = {name: await decode.metric(name) for name in steps}
    await fleet.complete([200] * 40, max_tokens=5)
    assert {name: await decode.metric(name) - before[name] for name in steps} == steps
    assert await decode.metric("vllm:cache_config_info") == 1
