"""Real `baton` processes, and a small client for them."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

BATON = [sys.executable, "-m", "baton"]
SCRIPT = [str(Path(sys.executable).with_name("baton"))]  # It starts without the fork server.
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 2}


def run_baton(*words, **options):
    command = [*BATON, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Client:
    def __init__(self, url):
        self.url = url

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @contextlib.asynccontextmanager
    async def open(self, path, body=None, method=None, **options):
        """Leaving the block closes the connection."""
        method = method or ("GET" if body is None and "data" not in options else "POST")
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as session,
            session.request(method, self.url + path, json=body, **options) as reply,
        ):
            yield reply

    async def call(self, path, body=None, **options):
        async with self.open(path, body, **options) as reply:
            text = await reply.text()
            return reply.status, strict_json(text) if text else None

    async def ok(self, path, body=None, **options):
        status, answer = await self.call(path, body, **options)
        assert status == 200, answer
        return answer

    async def complete(self, prompt, **fields):
        return await self.ok(COMPLETIONS, GREEDY | {"prompt": prompt} | fields)

    async def choices(self, prompt, **fields):
        return (await self.complete(prompt, **fields))["choices"]

    async def stream(self, path, body):
        async with self.open(path, body | {"stream": True}) as reply:
            assert reply.status == 200, await reply.text()
            *events, done, rest = (await reply.text()).split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    async def metric(self, name, **options):
        async with self.open("/metrics", **options) as reply:
            families = text_string_to_metric_families(await reply.text())
        values = [s.value for family in families for s in family.samples if s.name == name]
        assert values, f"no metric {name}"
        return sum(values)

    async def until(self, name, value, seconds=10):
        """Waits less than a lease lasts by default, so that expiry cannot pass for a release."""
        deadline = time.monotonic() + seconds
        while (now := await self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is {now}, not {value}"
            await asyncio.sleep(0.01)

    async def until_above(self, name, value):
        """Waits for a counter, which unlike a gauge cannot pass its value between two looks."""
        async with asyncio.timeout(120):
            while await self.metric(name) <= value:
                await asyncio.sleep(0.01)

    async def until_empty(self):
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            await self.until(f"vllm:{name}", 0)
        await self.until("baton:kv_leases", 0)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Server(Client):
    def __init__(self, command, log_file, **options):
        self._log_file = log_file
        with log_file.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log_file.read_text()

    @cached_property
    def url(self):
        """Waits until the server is ready."""
        word = "Routing" if "router" in self.process.args else "is ready"

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(word + r" at (http\S+)\n", self.log)

        return wait_for(announced)[1]

    def workers(self):
        with urllib.request.urlopen(f"{self.url}/workers") as reply:
            return json.load(reply)

    def worker(self, role):
        return Client(next(worker["url"] for worker in self.workers() if worker["role"] == role))


@dataclass
class Split:
    router: Server
    prefill: Server
    decode: Server

    async def until_empty(self):
        await self.prefill.until_empty()
        await self.decode.until_empty()


class Servers(contextlib.AbstractContextManager):
    """Starts processes, and ends them all. None of them may have printed a traceback."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *words, program=BATON, **options):
        command = [*program, *map(str, words)]
        command += [] if "--port" in command else ["--port", "0"]
        if {"up", "router"} & set(words[:1]) and "--split-threshold" not in words:
            command += ["--split-threshold", "0"]  # Most tests are about the split.
        names_drafts = re.search(r"(?<![\w-])--?(spec|sc)", " ".join(command))  # not in a path
        if {"up", "serve"} & set(words[:1]) and not names_drafts:
            command += ["--spec-method", "none"]  # Tests that interrupt a stream need it to last.
        self._started.append(Server(command, self._folder / f"{len(self._started)}.log", **options))
        return self._started[-1]

    def worker(self, model, role, *flags, env=None, **extra):
        config = {"kv_role": role, "kv_connector_extra_config": extra}
        return self.start(
            "serve", model, "--kv-transfer-config", json.dumps(config), *flags, env=env
        )

    def router(self, prefill, *decoders, flags=()):
        ports = [decoder.port for decoder in decoders]
        router = self.start(
            "router", "--prefiller-port", prefill.port, "--decoder-ports", *ports, *flags
        )
        wait_for(lambda: all(worker["healthy"] for worker in router.workers()))
        return router

    def split(self, model, prefill=(), decode=(), **extra):
        producer = self.worker(model, "kv_producer", *prefill, **extra)
        consumer = self.worker(model, "kv_consumer", *decode, **extra)
        return Split(self.router(producer, consumer), producer, consumer)

    def __exit__(self, *exception):
        for server in self._started:
            server.process.send_signal(signal.SIGINT)
        for server in self._started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(10)
            server.process.kill()
            server.process.wait()
        for server in self._started:
            before, found, after = server.log.partition("Traceback")
            assert not found, before[-1500:] + found + after[:6000]
