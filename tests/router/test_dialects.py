"""Chat, Messages and Responses give one answer, through the split and through a failover."""

import asyncio
import itertools
import re

import anthropic
import openai
import pytest

from tests.support.dialects import CONVERSATION, MESSAGES, RESPONSES
from tests.support.models import random_tokens
from tests.support.proxy import held_wire, router_over_cuts
from tests.support.sdks import answer_in, events_in, valid_events
from tests.support.servers import CHAT, COMPLETIONS
from tests.support.stand_in import joined
from tests.support.templates import template

TEMPLATE = template("{{ m.reasoning_content }}{{ m.content }}") + "<think>"
THINKING = "--reasoning-parser", "qwen3", "--chat-template", TEMPLATE
IMPATIENT = "--sse-keep-alive-interval", 0.02
# A random model would never end its reasoning, so the tokens of </think> get a push.
SAMPLED = {"logit_bias": dict.fromkeys((9617, 17400, 46), 80), "temperature": 5, "seed": 3}
LIMIT = {CHAT: "max_tokens", MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}
FAILOVERS, RUNNING = "baton:failovers_total", "vllm:num_requests_running"
ANSWERED = "vllm:e2e_request_latency_seconds_count"


def question(path, text, tokens, **fields):
    prompt = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": text}]}
    return prompt | {LIMIT[path]: tokens, "temperature": 0, "ignore_eos": True} | fields


@pytest.fixture(scope="module")
def worker(module_servers, tiny):
    return module_servers.worker(tiny, "kv_both", *THINKING)


@pytest.fixture(scope="module")
def split(module_servers, tiny, worker):
    """Its decode worker runs one sequence at a time, so that a second one queues."""
    decode = module_servers.worker(tiny, "kv_consumer", *THINKING, *IMPATIENT, "--max-num-seqs", 1)
    return module_servers.router(worker, decode, flags=IMPATIENT)


async def stream_of(server, path, body):
    async with server.open(path, body | {"stream": True}) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.text()


def anonymous(stream):
    """A stream without the request's own id and time."""
    (name,) = set(re.findall('"(?:chatcmpl-|msg_|resp_)([0-9a-f]{32})"', stream))
    created = r'("created(?:_at)?":)\d+'
    assert len({found[0] for found in re.finditer(created, stream)}) <= 1
    return re.sub(created, r"\g<1>0", stream.replace(name, "").replace(name[:16], ""))


def news_in(path, stream):
    events = valid_events(path, anonymous(stream))
    return [each for each in events if each.get("type") != "response.in_progress"]


async def test_one_conversation_has_the_same_tokens_in_all_three(split, worker):
    answers = [
        answer_in(path, await split.ok(path, CONVERSATION[path] | SAMPLED)) for path in LIMIT
    ]
    thought, _, calls, prompt_tokens, _ = answers[0]
    assert thought and calls
    assert answers == [answers[0]] * 3
    assert await split.metric("baton:kv_received_tokens_total") > 0
    for path in (f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"):
        counted = await split.ok(path, CONVERSATION[path.rpartition("/")[0]])
        assert counted["input_tokens"] == prompt_tokens
    # Only the same tokens are found in the cache, whatever their number.
    cached = (prompt_tokens - 1) // 16 * 16
    salted = SAMPLED | {"cache_salt": "once"}
    await worker.ok(CHAT, CONVERSATION[CHAT] | salted)
    usage = (await worker.ok(MESSAGES, CONVERSATION[MESSAGES] | salted))["usage"]
    assert usage["cache_read_input_tokens"] == cached
    usage = (await worker.ok(RESPONSES, CONVERSATION[RESPONSES] | salted))["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == cached


async def test_the_sdks_put_streams_together_to_the_whole_replies(split, tiny):
    expected = answer_in(CHAT, await split.ok(CHAT, CONVERSATION[CHAT] | SAMPLED))
    common = {"model": tiny, "extra_body": SAMPLED}
    async with (
        anthropic.AsyncAnthropic(base_url=split.url, api_key="none") as client,
        client.messages.stream(**CONVERSATION[MESSAGES], **common) as stream,
    ):
        message = await stream.get_final_message()
    assert (answer_in(MESSAGES, message.to_dict()), message.stop_reason) == (expected, "tool_use")
    async with (
        openai.AsyncOpenAI(base_url=f"{split.url}/v1", api_key="none") as client,
        client.responses.stream(**CONVERSATION[RESPONSES], **common) as stream,
    ):
        deltas = [each.delta async for each in stream if each.type.endswith(".delta")]
        response = await stream.get_final_response()
    assert answer_in(RESPONSES, response.to_dict()) == expected
    assert "".join(deltas) == expected[0] + response.output[-1].arguments


async def test_a_stream_that_is_cut_again_and_again_keeps_every_event(servers, worker):
    """The workers that take over find the prompt cached, but the usage is that of the first."""
    allowances = itertools.cycle([2600, 3100, 3600])  # Each has room for the longest event.
    async with router_over_cuts(servers, worker, lambda: next(allowances)) as router:
        for path, body in CONVERSATION.items():
            body = body | SAMPLED | {"stream_options": {"include_usage": True}}
            expected = await stream_of(worker, path, body | {"cache_salt": f"whole {path}"})
            valid_events(path, expected)
            before = await router.metric(FAILOVERS)
            moved = await stream_of(router, path, body | {"cache_salt": f"cut {path}"})
            assert anonymous(moved).split("\n\n") == anonymous(expected).split("\n\n")
            assert await router.metric(FAILOVERS) > before


async def test_a_worker_that_is_killed_in_mid_stream_changes_no_event(servers, tiny, worker):
    doomed = servers.worker(tiny, "kv_both", *THINKING)
    bodies = {path: question(path, "Hi", 200, stream=True) for path in LIMIT}
    begun = asyncio.Barrier(len(bodies) + 1)

    async def read(path):
        async with router.open(path, bodies[path]) as reply:
            start = await reply.content.readuntil(b"delta")
            await begun.wait()
            return (start + await reply.content.read()).decode()

    expected = await asyncio.gather(*(stream_of(worker, *each) for each in bodies.items()))
    async with held_wire(doomed, after=4000) as wire:
        router = await asyncio.to_thread(servers.router, doomed, wire)
        before, reading = await worker.metric(ANSWERED), asyncio.gather(*map(read, bodies))
        await begun.wait()
        async with joined(router, decode=[worker]):
            doomed.process.kill()
            assert list(map(anonymous, await reading)) == list(map(anonymous, expected))
    await worker.until(ANSWERED, before + len(bodies))


async def test_a_stream_that_cannot_go_on_ends_with_its_apis_error(servers, worker):
    allowances = iter(())
    async with router_over_cuts(servers, worker, lambda: next(allowances, 0), wires=4) as router:
        allowances = iter([2000])
        *_, last = events_in(await stream_of(router, MESSAGES, question(MESSAGES, "Hi", 99)))
        assert (last["type"], last["error"]["type"]) == ("error", "api_error")
        allowances = iter([2000])
        stream = await stream_of(router, RESPONSES, question(RESPONSES, "Hi", 99))
    events = valid_events(RESPONSES, stream)
    assert [each["type"] for each in events[-2:]] == ["error", "response.failed"]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))


@pytest.mark.parametrize("through_router", [True, False])
async def test_a_stream_that_waits_gets_keep_alives_and_the_same_events(
    split, worker, through_router
):
    decode = split.worker("decode")
    front = split if through_router else decode
    signs = {CHAT: b": keep-alive", MESSAGES: b"event: ping", RESPONSES: b"event: response.in_p"}
    endless = {"prompt": random_tokens(4), "max_tokens": 100_000, "ignore_eos": True}
    for path, sign in signs.items():
        blocker = asyncio.create_task(decode.call(COMPLETIONS, endless))
        await decode.until(RUNNING, 1)
        async with front.open(path, body := question(path, "Hi", 5, stream=True)) as reply:
            start = b"".join([await reply.content.readuntil(sign) for _ in range(3)])
            blocker.cancel()
            stream = (start + await reply.content.read()).decode()
        assert news_in(path, stream) == news_in(path, await stream_of(worker, path, body))
        await decode.until_empty()


async def test_keep_alives_come_while_prefill_computes(split, worker):
    body = {"prompt": random_tokens(120_000), "stream": True}
    async with split.open(COMPLETIONS, body) as reply:
        await worker.until(RUNNING, 1)
        for _ in range(10):
            assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"
    await worker.until_empty()


async def test_errors_and_keys_are_each_apis_own(servers, tiny):
    fleet = servers.start("up", tiny, "--api-key", "secret", "--seed", 0)
    ask = {"model": tiny, "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    async with anthropic.AsyncAnthropic(base_url=fleet.url, api_key="secret") as client:
        assert (await client.messages.create(**ask)).stop_reason == "max_tokens"
        for asked, fields, kind in [
            (client.with_options(api_key="wrong"), {}, "authentication_error"),
            (client, {"model": "other"}, "not_found_error"),
            (client, {"max_tokens": 0}, "invalid_request_error"),
        ]:
            with pytest.raises(anthropic.APIStatusError) as refusal:
                await asked.messages.create(**ask | fields)
            body = refusal.value.body
            assert (body["type"], body["error"]["type"]) == ("error", kind)
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="secret") as client:
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.responses.create(model=tiny, input="Hi", previous_response_id="resp_1")
        assert refusal.value.param == "previous_response_id"
