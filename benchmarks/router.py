"""Measures the router alone on one core. Stub workers and clients share the other cores."""

import argparse
import asyncio
import os
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import psutil
from aiohttp import web

from baton.shared.dialects.openai_reply import DONE, server_sent_event
from baton.shared.machine import allow_many_sockets
from baton.shared.protocol import routed
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task
from tests.support.servers import COMPLETIONS, Client, Servers

CHOICE = {"index": 0, "text": " token", "logprobs": None, "finish_reason": None}
CHUNK = {"id": "cmpl-" + "0" * 32, "created": 0, "model": "stub", "choices": [CHOICE]}
TOKEN = routed.frame(server_sent_event(CHUNK), choice=0, token=1234)
ENDLESS = 1_000_000  # the max_tokens of a stream that never ends


class Stub:
    """Speaks a worker's side of every call. An endless stream gets a token at each `tick`."""

    def __init__(self) -> None:
        self.endless: list[asyncio.Transport] = []

    async def start(self) -> Client:
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post(routed.PREPARE + COMPLETIONS, self._prepare)
        app.router.add_post(routed.LEASES, self._lease)
        app.router.add_post(routed.GENERATE + COMPLETIONS, self._generate)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        return Client(f"http://127.0.0.1:{runner.addresses[0][1]}")

    def tick(self) -> None:
        for transport in self.endless:
            transport.write(b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN))

    async def _models(self, request: web.Request) -> web.Response:
        return web.Response(headers={routed.STATUS_HEADER: '{"instance": "stub"}'})

    async def _prepare(self, request: web.Request) -> web.Response:
        sampling = Sampling((await request.json()).get("max_tokens", ENDLESS))
        task = Task([Prompt(list(range(100)))], sampling, id="0" * 32, stream=True)
        return web.Response(body=msgspec.msgpack.encode(routed.Prepared(task, [100])))

    async def _lease(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(Ticket("stub", 1, "0" * 32)) + b"\n")

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": routed.FRAMES})
        count = routed.decode(await request.read(), routed.Assignment).task.sampling.max_tokens
        await response.prepare(request)
        await response.write(TOKEN * (1 if count == ENDLESS else count))
        if count == ENDLESS:
            assert request.transport is not None
            self.endless.append(request.transport)
            await asyncio.Event().wait()
        await response.write(routed.frame(DONE))
        return response


class Reader(asyncio.Protocol):
    """The cheapest possible client, so that the router is what gets measured."""

    chunks = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"
        transport.write(head.encode() + b"{}")

    def data_received(self, data: bytes) -> None:
        Reader.chunks += data.count(b"data: ")


async def relay(router: Client, process: psutil.Process, stub: Stub, streams: int) -> None:
    """Each token is sent when its stream's last one has arrived, so none can travel together."""
    loop = asyncio.get_running_loop()
    clients = [
        await loop.create_connection(Reader, "127.0.0.1", router.port) for _ in range(streams)
    ]
    while Reader.chunks < streams:
        await asyncio.sleep(0.01)
    start, busy, Reader.chunks = time.perf_counter(), sum(process.cpu_times()[:2]), 0
    for ticks in range(1, 151):
        stub.tick()
        while Reader.chunks < ticks * streams:
            await asyncio.sleep(0.001)
    seconds, busy = time.perf_counter() - start, sum(process.cpu_times()[:2]) - busy
    print(f"{streams} streams: {Reader.chunks / seconds:,.0f} chunks a second,", end=" ")
    print(f"with the router's core {busy / seconds:.0%} busy", flush=True)
    for transport, _ in clients:
        transport.close()


async def churn(router: Client, process: psutil.Process, requests: int) -> None:
    async def send(numbers: range) -> None:
        for number in numbers:
            body = {"prompt": f"{number} " * 100, "max_tokens": 4, "stream": True}
            async with session.post(router.url + COMPLETIONS, json=body) as reply:
                assert (await reply.read()).endswith(DONE)

    async with aiohttp.ClientSession() as session:
        for done in range(0, requests, requests // 5):
            start, end = time.perf_counter(), done + requests // 5
            await asyncio.gather(*(send(range(done + i, end, 64)) for i in range(64)))
            rate, memory = (end - done) / (time.perf_counter() - start), process.memory_info().rss
            print(
                f"After {end:,} requests ({rate:,.0f} a second): {memory / 1e6:.1f} MB", flush=True
            )


async def report(servers: Servers, arguments: argparse.Namespace) -> None:
    stub = Stub()
    worker = await stub.start()
    router = await asyncio.to_thread(servers.router, worker, worker)
    process, (first, *others) = psutil.Process(router.process.pid), sorted(os.sched_getaffinity(0))
    process.cpu_affinity([first])
    os.sched_setaffinity(0, others)
    await churn(router, process, arguments.requests)
    await relay(router, process, stub, arguments.streams)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=100_000)
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        asyncio.run(report(servers, parser.parse_args()))


if __name__ == "__main__":
    main()
