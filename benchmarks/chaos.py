"""Sends streams through two prefill and two decode workers while the workers are killed, stopped
and drained, and their KV messages are damaged. Every answer must equal that of an undisturbed
colocated worker."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil

from tests.support.models import random_tokens
from tests.support.processes import free_port
from tests.support.proxy import damaged, wire_to
from tests.support.servers import COMPLETIONS, GREEDY, Client, Servers
from tests.support.tiny import make_tiny

Json = dict[str, Any]
FAULTS = "kill decode", "corrupt", "stop decode", "kill prefill", "cut", "stop prefill"
FAULTS += ("drain decode", "drain prefill")
TIMEOUT_SECONDS = 2  # how long the router waits for a silent worker, and decode for a KV message
REQUESTS_A_FAULT = 20


def new_request(rng: random.Random) -> Json:
    prompt = random_tokens(256, rng.randrange(4)) + random_tokens(rng.randint(1, 900), rng.random())
    body = GREEDY | {"prompt": prompt, "max_tokens": rng.randint(20, 100), "stream": True}
    if rng.random() < 0.5:
        body |= {"temperature": 1, "top_k": 50, "seed": rng.getrandbits(32), "stop": ["e s", "t p"]}
        body |= {"n": rng.randint(1, 2), "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    return body


async def stream(server: Client, body: Json, chunks: int | None = None) -> tuple[list[Json], float]:
    """Returns each sample's chunks in order, and the longest wait for a chunk. If `chunks` is
    given, the client disconnects after that many."""
    choices, ids, times = [], set(), [time.monotonic()]
    async with server.open(COMPLETIONS, body) as reply:
        assert reply.status == 200, await reply.text()
        async for line in reply.content:
            if line.startswith(b"data: {") and len(choices) != chunks:
                chunk = json.loads(line.removeprefix(b"data: "))
                assert "error" not in chunk, chunk
                choices += chunk["choices"]
                ids.add(chunk["id"])
                times.append(time.monotonic())
            elif line.strip():
                break
    assert len(ids) <= 1
    pause = max((b - a for a, b in itertools.pairwise(times)), default=0)
    return sorted(choices, key=lambda choice: choice["index"]), pause


class Fleet:
    def __init__(self, servers: Servers, model: str, rng: random.Random) -> None:
        self._servers, self._model, self._rng = servers, model, rng
        self._kv_fault: str | None = None  # The damage to do to the next large KV message.
        self._flags: dict[str, list[str]] = {}
        self.workers: dict[str, Any] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for name in ("prefill0", "prefill1", "decode0", "decode1"):
                port = free_port()
                relay = await stack.enter_async_context(wire_to(port, lambda: self._damage))
                extra = {"public_port": relay.port, "timeout_seconds": TIMEOUT_SECONDS}
                config = {"kv_role": "kv_both", "kv_port": port, "kv_connector_extra_config": extra}
                self._flags[name] = [f"--kv-transfer-config={json.dumps(config)}", "--threads=1"]
                self._start(name, free_port())
            ports = [worker.port for worker in self.workers.values()]
            flags = "--health-timeout", TIMEOUT_SECONDS, "--split-threshold", 64
            flags += "--worker-wait", 60  # Both decode workers may miss so short a check.
            self.router = self._servers.start(
                "router", "--prefiller-ports", *ports[:2], "--decoder-ports", *ports[2:], *flags
            )
            await self.until_healthy()
            yield

    def _start(self, name: str, port: int) -> None:
        words = "serve", self._model, "--port", port, *self._flags[name]
        self.workers[name] = self._servers.start(*words)

    async def _damage(self, data: bytes) -> bytes:
        if not self._kv_fault or len(data) < 4096:
            return data
        fault, self._kv_fault = self._kv_fault, None
        return bytes(await damaged(data, fault))

    async def until_healthy(self) -> None:
        while not all(w["healthy"] and not w["draining"] for w in await self.router.ok("/workers")):
            await asyncio.sleep(0.05)

    async def inject(self, fault: str, answers: "asyncio.Future[Any]") -> None:
        """Injects a fault. A signal goes to a worker that has requests, unless all `answers` are
        done first. The call then returns when every worker is healthy again."""
        if fault in ("cut", "corrupt"):
            self._kv_fault = fault
            return
        action, role = fault.split()
        names = itertools.cycle(self._rng.sample([f"{role}0", f"{role}1"], 2))
        while not await self.workers[name := next(names)].metric("vllm:num_requests_running"):
            if answers.done():
                break
            await asyncio.sleep(0.005)  # The router may have set one of them aside.
        worker = self.workers[name]
        await asyncio.sleep(self._rng.uniform(0, 0.1 if role == "prefill" else 0.6))
        if action == "stop":
            worker.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(TIMEOUT_SECONDS + 1)
            worker.process.send_signal(signal.SIGCONT)
        else:
            worker.process.send_signal(signal.SIGKILL if action == "kill" else signal.SIGTERM)
            await asyncio.to_thread(worker.process.wait)
            self._start(name, worker.port)
            await asyncio.to_thread(lambda: self.workers[name].url)
        await self.until_healthy()


async def run(servers: Servers, model: str, faults: int, seed: int) -> dict[str, list[float]]:
    """Returns the longest pause of each round, grouped by fault. Raises if a request fails, an
    answer differs or a block leaks."""
    rng, pauses = random.Random(seed), defaultdict(list)
    lone, fleet = servers.start("serve", model), Fleet(servers, model, rng)
    async with fleet.running():
        for fault in ["none", *itertools.islice(itertools.cycle(FAULTS), faults)]:
            bodies = [new_request(rng) for _ in range(REQUESTS_A_FAULT)]
            leaving = [rng.randrange(10) if i % 10 == 0 else None for i in range(len(bodies))]
            expected = await asyncio.gather(*(stream(lone, body) for body in bodies))
            answers = asyncio.gather(*map(stream, [fleet.router] * len(bodies), bodies, leaving))
            if fault != "none":
                await asyncio.wait_for(fleet.inject(fault, answers), 120)
            for (got, _), (want, _), left in zip(await answers, expected, leaving, strict=True):
                assert got == want or left is not None, f"an answer differs after '{fault}'"
            pauses[fault].append(max(pause for _, pause in answers.result()))
            for worker in fleet.workers.values():
                await worker.until_empty()
        assert await fleet.router.metric("baton:failovers_total") > 0
        assert not any(worker["requests"] for worker in await fleet.router.ok("/workers"))
    return pauses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50, help=f"{REQUESTS_A_FAULT} requests each")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        os.environ["BATON_CACHE_DIR"] = folder
        model = str(make_tiny("granitemoe", Path(folder, "model")))
        pauses = asyncio.run(run(servers, model, arguments.faults, arguments.seed))
    assert not psutil.Process().children(recursive=True)
    print("No request failed or differed, and nothing leaked.\n")
    print("| Fault | Times | Longest pause, s: median | Worst |\n" + "| --- " * 4 + "|")
    for fault, each in pauses.items():
        print(f"| {fault} | {len(each)} | {statistics.median(each):.1f} | {max(each):.1f} |")


if __name__ == "__main__":
    main()
