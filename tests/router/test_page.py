"""The live page in a real browser, and the Grafana dashboard."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import pytest
from filelock import FileLock
from playwright.async_api import expect

from baton.router.fleet import Fleet
from baton.router.health import connection_trace
from baton.router.journal import Journal
from baton.router.options import RouterOptions
from baton.router.worker import Worker, WorkerFaultError
from baton.shared.models.hashing import short_hash
from baton.shared.protocol.errors import ApiError
from tests.support.browser import needs_browser, screens_of
from tests.support.models import random_tokens
from tests.support.processes import free_port
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, Client, wait_for

KEY = {"Authorization": "Bearer secret"}
MARKUP = "<img src=x onerror=alert(1)>"
PHASES = ["router", "queue", "prefill", "transfer", "decode"]
ENDLESS = GREEDY | {"prompt": [5], "max_tokens": 100_000, "stream": True, "logprobs": None}
DASHBOARD = Path(__file__).parents[2] / "docs" / "grafana.json"


@pytest.fixture(scope="module")
def fleet(module_servers, tiny_of):
    """The model's first layer is dense."""
    short = "--override-generation-config", '{"max_new_tokens": 200}'
    return module_servers.start("up", tiny_of("deepseek_v3"), "--api-key", "secret", *short)


def named(name):
    return KEY | {"X-Request-Id": name}


def row_of(name):
    return f".request:has(summary code:text-is('{name}'))"


async def record_of(router, name):
    async with asyncio.timeout(60):
        while True:
            for row in (await router.ok("/activity", headers=KEY))["requests"]["ended"]:
                if row["id"] == name:
                    return row


async def token_times(router, name, **fields):
    """Streams an answer, and returns for each choice the seconds after which its tokens came."""
    times, sent = defaultdict(list), time.monotonic()
    body = GREEDY | {"stream": True, "logprobs": None} | fields
    async with router.open(COMPLETIONS, body, headers=named(name)) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                times[json.loads(line[6:])["choices"][0]["index"]].append(time.monotonic() - sent)
    return times


async def first_token_bounds(router, name, **fields):
    """Streams an answer. Returns for how many seconds the request was seen to wait at the router,
    and after how many its first token came."""
    asking = asyncio.create_task(token_times(router, name, max_tokens=2, **fields))
    waited, first_seen = 0, None
    while not asking.done():
        asked = time.monotonic()
        rows = (await router.ok("/activity"))["requests"]["under_way"]
        if any((row["id"], row["state"]) == (name, "waiting") for row in rows):
            first_seen = first_seen or time.monotonic()
            waited = max(0, asked - first_seen)
        await asyncio.wait([asking], timeout=0.1)
    return waited, (await asking)[0][0]


async def decoder_of(router):
    workers = await router.ok("/workers", headers=KEY)
    return next(worker for worker in workers if worker["role"] == "decode")


@contextlib.asynccontextmanager
async def drained(router):
    path = f"/workers/{(await decoder_of(router))['id']}"
    await router.ok(path, {"draining": True}, method="PATCH", headers=KEY)
    try:
        yield
    finally:
        await router.ok(path, {"draining": False}, method="PATCH", headers=KEY)


async def seconds_in(row):
    """Returns the times in a request's detail, which must be in sight."""
    await expect(row.locator("dl")).to_be_visible()
    names, values = (await row.locator("dt").all_inner_texts(), row.locator("dd"))
    pairs = zip(names, map(str.split, await values.all_inner_texts()), strict=True)
    return {name: float(v[0]) / (1000 if v[1] == "ms" else 1) for name, v in pairs if len(v) == 2}


@contextlib.asynccontextmanager
async def signed_in(router):
    async with screens_of(router.url) as screens:
        for page in screens:
            await page.get_by_label("API key").fill("secret")
        await screens.show("#status", "2 workers: 2 healthy")
        yield screens


async def test_activity_accounts_for_a_request_and_holds_none_of_its_text(fleet):
    assert (await fleet.call("/activity"))[0] == 401
    body = {"prompt": [random_tokens(300), [5] * 8], "max_tokens": 9, "ignore_eos": True, "n": 2}
    await fleet.ok(COMPLETIONS, body | {"prompt": random_tokens(300, 1)}, headers=named("one"))
    cursor = (await fleet.ok("/activity", headers=KEY))["requests"]["cursor"]
    await fleet.ok(COMPLETIONS, body, headers=named("batch"))
    _, refusal = await fleet.call(COMPLETIONS, body | {"model": "private"}, headers=named("bad"))
    assert "private" in refusal["error"]["message"]

    report = await fleet.ok(f"/activity?cursor={cursor}", headers=KEY)
    assert "private" not in json.dumps(report["requests"])
    names = "id", "state", "status", "prompt_tokens", "output_tokens"
    assert [[row[name] for name in names] for row in report["requests"]["ended"]] == [
        ["batch", "finished", 200, 308, 36],
        ["bad", "failed", 404, None, None],
    ]
    one = await record_of(fleet, "one")
    assert min(one["phases"][name] for name in PHASES) > 0
    assert sum(one["phases"].values()) == pytest.approx(one["seconds"])
    assert 0 < 8 * one["token_gap"] <= one["phases"]["decode"]
    config = json.loads(Path(fleet.process.args[4], "config.json").read_text())
    prefill = report["workers"][0]["activity"]
    assert sum(prefill["expert_loads"][0]) == 608 * config["num_experts_per_tok"]
    layers = range(config["first_k_dense_replace"], config["num_hidden_layers"])
    assert prefill["expert_layers"] == list(layers) and layers[0] > 0


def test_a_workers_error_message_stays_off_the_page():
    journal, worker = Journal(), Worker("http://127.0.0.1:1", "decode")
    with journal.entry(COMPLETIONS) as entry:
        entry.note_attempt(worker)
        entry.note_failure(WorkerFaultError(worker, "quoted a prompt", ApiError("")), worker)
    (row,) = journal.report("")["ended"]
    assert row.attempts[0].failure == "The worker at http://127.0.0.1:1 answered with an error."


async def test_the_time_for_a_token_is_that_of_one_sample(fleet):
    """The router has each token after the worker has made it, and before the client has it."""
    decode, name = Client((await decoder_of(fleet))["url"]), "vllm:e2e_request_latency_seconds_sum"
    before = await decode.metric(name, headers=KEY)
    times = await token_times(fleet, "four", prompt=[5], max_tokens=300, n=4)
    on_worker = await decode.metric(name, headers=KEY) - before
    row = await record_of(fleet, "four")
    least = on_worker - sum(each[0] for each in times.values())
    most = sum(each[-1] - row["first_token"] for each in times.values())
    assert row["output_tokens"] == 1200
    assert least <= 4 * 299 * row["token_gap"] <= most


async def test_a_silent_worker_is_loading_only_until_its_process_has_answered():
    async def answer_once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        await reader.read()
        writer.close()

    async def state(patience=0.5):
        await Fleet(session, session, RouterOptions(health_timeout=patience)).probe(worker)
        return worker.state()

    async def state_once_connected():
        while not worker.listens:
            await state()
        return worker.state()

    address = "127.0.0.1", free_port()
    async with aiohttp.ClientSession(trace_configs=[connection_trace()]) as session:
        with socket.create_server(address) as listener:
            worker = Worker(f"http://127.0.0.1:{address[1]}", "decode")
            assert await state_once_connected() == "loading"
            async with await asyncio.start_server(answer_once, sock=listener):
                assert [await state(60), await state()] == ["healthy", "down"]  # It hangs.
        assert await state(60) == "down"
        with socket.create_server(address):
            assert await state_once_connected() == "loading"


@needs_browser
async def test_a_wrong_key_is_called_wrong_and_the_right_one_shows_every_detail(fleet):
    for name in (MARKUP, *(f"filler-{number}" for number in range(25))):
        await fleet.ok(COMPLETIONS, GREEDY | {"prompt": [5], "max_tokens": 2}, headers=named(name))
    async with screens_of(fleet.url) as screens:
        desktop, phone = screens
        await screens.show("#status", "needs its API key")
        await desktop.get_by_label("API key").fill("wrong")
        await phone.get_by_label("API key").fill("secret\N{RIGHT SINGLE QUOTATION MARK}")
        await screens.show("#status", "That key is wrong")
        await screens.fit("wrong-key")
        for page in screens:
            await page.get_by_label("API key").fill("secret")
        await screens.show(".worker .state", ["healthy", "healthy"])

        await screens.show("#experts-note", re.compile(r"Busiest: layer [1-9]\d*, expert \d+"))
        workers = (await fleet.ok("/activity", headers=KEY))["workers"]
        loads = [worker["activity"]["expert_loads"][0] for worker in workers]
        layer = workers[0]["activity"]["expert_layers"][0]
        await phone.locator("#expert-grid").tap(position={"x": 2, "y": 2})
        for key in ("ArrowRight", "ArrowRight"):
            await desktop.locator("#expert-grid").press(key)
        for page, expert in [(phone, 0), (desktop, 1)]:
            count = sum(each[expert] for each in loads)
            told = f"Chosen {count:,} times: layer {layer}, expert {expert} "
            await expect(page.locator("#expert")).to_contain_text(told)

        await screens.show("#requests-note", "Showing 20 of")
        await phone.get_by_label("Hold the list").tap()
        for page in screens:
            await expect(page.locator(row_of(MARKUP))).to_have_count(0)
            await page.get_by_label("Search requests").fill("ONERROR finished")
        await screens.show(
            ".request", re.compile(r"\d\d:\d\d:\d\d\s+<img.+\s+finished\s+1 in, 2 out")
        )
        await desktop.locator("summary").press("Enter")
        await phone.locator("summary").tap()
        for page in screens:
            assert set(PHASES) < set(await seconds_in(page.locator(".request")))
            assert (await page.locator(".bar").bounding_box())["width"] > 200
        await screens.fit("detail")

        await desktop.get_by_label("Search requests").fill("")
        await desktop.get_by_role("button", name="Copy id").click()
        dots = await phone.locator("#first-token circle").count()  # All those requests have ended.
        await fleet.ok(COMPLETIONS, GREEDY | {"prompt": [5]}, headers=named("newer"))
        await expect(desktop.locator(".request").first).to_contain_text("newer")
        await expect(phone.locator(".request")).to_have_count(1)
        await phone.get_by_label("Search requests").fill("newer")
        for page in screens:
            await expect(page.locator("#first-token circle")).to_have_count(dots + 1)
        await expect(phone.locator(".request")).to_have_count(0)
        await phone.get_by_label("Hold the list").tap()
        await expect(phone.locator(".request")).to_have_count(1)
        assert await desktop.evaluate("String(getSelection())") == MARKUP
        await desktop.get_by_label("Prompt").press("Control+V")
        await expect(desktop.get_by_label("Prompt")).to_have_value(MARKUP)


@needs_browser
async def test_a_conversation_has_a_history_takes_turns_and_scrolls(fleet):
    async with signed_in(fleet) as screens:
        page, sent = screens.phone, []
        page.on(
            "request", lambda call: call.url.endswith(CHAT) and sent.append(call.post_data_json)
        )
        notes = page.locator("#conversation .note")

        async def say(text):
            await page.get_by_label("Prompt").fill(text)
            await page.get_by_label("Prompt").press("Enter")

        async with drained(fleet):
            await say("Never mind")
            await screens.show("#counts", "1 waiting at the router")
            await page.get_by_role("button", name="Stop").tap()
            await say(MARKUP)
            await say("And then?")
            await expect(notes).to_contain_text(["Stopped", "first token", "the answer above"])
        await expect(notes).to_contain_text(["Stopped", "the first after", "the first after"])
        answer = await page.locator(".answer").nth(1).text_content()
        turns = [("user", MARKUP), ("assistant", answer), ("user", "And then?")]
        assert [tuple(message.values()) for message in sent[-1]["messages"]] == turns
        await screens.show(".outcome", ["finished", "finished", "client left"])
        assert await page.locator("#conversation").evaluate("log => log.scrollTop") > 0
        await expect(notes.last).to_be_in_viewport()
        await screens.fit("conversation")

        await page.get_by_role("button", name="New conversation").tap()
        await page.get_by_label("API key").fill("wrong")
        await say("Hello")
        await expect(notes).to_have_text(["The API key is missing or wrong."])
        assert len(sent[-1]["messages"]) == 1


@needs_browser
async def test_the_page_follows_a_server_from_loading_to_shutdown(servers, tiny, packed_weights):
    with FileLock(packed_weights / f"{short_hash(tiny)}.lock") as weights:  # Workers wait for it.
        up = servers.start("up", tiny, "--served-model-name", MARKUP, "--drain-timeout", 600)
        router = Client(wait_for(lambda: re.search(r"Routing at (\S+)\n", up.log))[1])
        async with screens_of(router.url) as screens:
            await screens.show("header", re.compile(rf"{re.escape(MARKUP)}\s+Loading the model"))
            await screens.show(".worker .state", ["loading", "loading"])
            await screens.fit("loading")
            weights.release()
            await screens.show("#status", "2 workers: 2 healthy")
            await asyncio.to_thread(lambda: up.url)

            await check_first_token_times(router, screens)
            await check_failover(router, screens)
            await check_pause_and_update(router, screens, tiny)
            await check_shutdown(router, screens, up.process)


async def check_first_token_times(router, screens):
    long = await first_token_bounds(router, "long", prompt=random_tokens(6000))
    decode = Client((await decoder_of(router))["url"])
    queue, transfer, on_worker = [
        await decode.metric(f"{name}_seconds_sum")
        for name in ("vllm:request_queue_time", "baton:kv_transfer", "vllm:time_to_first_token")
    ]
    async with drained(router):
        asking = asyncio.create_task(first_token_bounds(router, "late", prompt=[5]))
        await screens.show("#status", "1 drained, 1 healthy. No decode worker takes requests")
        await screens.show(row_of("late"), "waiting at the router")
        await screens.show("#counts", "0 on workers, 1 waiting at the router")
        await screens.fit("drained")
    await check_first_token(screens, "late", *await asking)
    phases = {"queue": queue, "transfer": transfer, "prefill": on_worker - queue - transfer}
    await check_first_token(screens, "long", *long, **phases)
    await expect(screens.desktop.locator("#first-token circle")).to_have_count(2)


async def check_first_token(screens, name, waited, seconds, **phases):
    """The page's times lie between the client's bounds, and are the `phases` of the worker's
    metrics. The only slack is for the page's rounding, so no stall can break this."""
    await screens.show(row_of(name), "finished")
    for page in screens:
        await page.locator(f"{row_of(name)} summary").click()
        shown = await seconds_in(page.locator(row_of(name)))
        assert shown["router"] >= waited or shown["router"] == rounded(waited)
        assert shown["first token"] <= seconds or shown["first token"] == rounded(seconds)
        assert sum(map(shown.get, PHASES[:4])) == rounded(shown["first token"], terms=5)
        assert {phase: shown[phase] for phase in phases} == {
            phase: rounded(each) for phase, each in phases.items()
        }


def rounded(seconds, terms=1):
    """The page shows three digits, and at most tenths of a millisecond."""
    return pytest.approx(seconds, abs=terms * 0.00005 + min(terms, 2) * 0.0051 * seconds)


async def check_failover(router, screens):
    pid = (await decoder_of(router))["pid"]
    async with router.open(COMPLETIONS, ENDLESS, headers=named("mover")) as reply:
        reading = asyncio.create_task(reply.text())
        os.kill(pid, signal.SIGKILL)
        meanwhile = await first_token_bounds(router, "meanwhile", prompt=[5])
        await screens.show(row_of("mover"), "running, moved")
        await router.ok("/pause?mode=abort", method="POST")
        await router.ok("/resume", method="POST")
        tokens = (await reading).count('"choices"')
    await check_first_token(screens, "meanwhile", *meanwhile)
    await screens.show(row_of("mover"), re.compile(rf"503, moved.*\s+1 in, {tokens} out"))
    await screens.show("#counts", "0 on workers, 0 waiting")
    for page in screens:
        await page.locator(f"{row_of('mover')} summary").click()
    await screens.show(f"{row_of('mover')} li:first-child", "failed")
    await screens.fit("failover")


async def check_pause_and_update(router, screens, model):
    await router.ok("/pause?mode=keep", method="POST")
    await screens.show("#status", "Paused. New requests wait.")
    await screens.show(".worker .state", ["paused", "paused"])
    await router.ok("/resume", method="POST")
    async with router.open(COMPLETIONS, ENDLESS):  # The update waits for it.
        update = asyncio.create_task(router.ok("/update_weights_from_disk", {"model_path": model}))
        await screens.show(".worker .state", ["healthy", "updating"])
    await update


async def check_shutdown(router, screens, process):
    async with router.open(COMPLETIONS, ENDLESS, headers=named("last")):
        async with drained(router):
            await screens.show(".worker .state", ["healthy", "draining"])
        process.terminate()
        await screens.show("#status", "Shutting down, with 1 request left")
        await screens.show(".worker .state", ["drained", "draining"])
        await screens.show(row_of("last"), "running")
        await screens.fit("shutting-down")
    await screens.show("#status", "The server has shut down")
    await screens.show(".worker .state", ["unknown", "unknown"])
    await screens.show(row_of("last"), re.compile("unknown|client left"))
    await screens.fit("shut-down")


async def test_the_dashboard_asks_only_for_metrics_that_exist(fleet):
    async with fleet.open("/metrics", headers=KEY) as reply:
        exported = set(re.findall(r"^\w+:\w+", await reply.text(), re.MULTILINE))
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    asked = {name for query in queries for name in re.findall(r"\w+:\w+", query)}
    assert len(asked) > 15
    assert asked <= exported
