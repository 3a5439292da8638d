"""Meets each limit in turn while a bystander streams through the router: at the usual size, at ten
times that, at the limit and past it. No worker may be marked down, no event loop may stall for
more than 100 ms of CPU time, and no process may pass its cap on memory.

A client whose answer would take long leaves after a few seconds, which is a test in itself.
"""

import argparse
import asyncio
import contextlib
import gzip
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil

from baton.shared.machine import allow_many_sockets
from baton.shared.protocol import limits, routed
from baton.shared.protocol.body import MAX_BODY_BYTES, MAX_DEPTH, MAX_FIELDS, MAX_VALUES
from baton.shared.protocol.cost import token_bytes
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task
from tests.support.models import LONG_TEXT
from tests.support.servers import CHAT, COMPLETIONS, Server, Servers
from tests.support.tiny import make_tiny

Json = dict[str, Any]
CONTEXT = 131_072
END_OF_TEXT = 2
PLACES = 128 + 1024  # a worker's --max-num-seqs plus its --max-queued-requests
MOST_STALL_SECONDS = 0.1
REFUSAL_SECONDS = 60  # A client that is past a limit waits for its refusal, even on a busy machine.
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "Hello", "max_tokens": 2}
ENDLESS = {"ignore_eos": True, "temperature": 0}
BYSTANDER = ENDLESS | {"prompt": "Hello", "max_tokens": 200, "stream": True}


@dataclass(frozen=True)
class Case:
    """`body` makes a request of a given size."""

    name: str
    usual: int
    limit: int
    body: Callable[[int], Json | bytes]
    route: str = COMPLETIONS
    past: int | None = None  # by default one more than the limit
    patience: float = 2.0  # seconds until the client leaves
    patience_at_limit: float | None = None  # if the answer takes too long to wait for only there
    headers: dict[str, str] = field(default_factory=dict)
    copies: Callable[[int], int] = lambda size: 1  # that are sent at once

    @property
    def sizes(self) -> list[int]:
        tenfold = [10 * self.usual] if 10 * self.usual < self.limit else []
        return [self.usual, *tenfold, self.limit, self.past or self.limit + 1]


def text(length: int) -> str:
    plain = LONG_TEXT.encode("ascii", "ignore").decode().replace('"', "'").replace("\n", " ")
    plain = " ".join(plain.replace("\\", "").split())
    return (plain * (length // len(plain) + 1))[:length]


def ids(count: int, first: int = 10) -> list[int]:
    """Ids of two digits, so that the most that a request may hold fit in a body."""
    return [10 + first % 90, 10 + first // 90, *[42] * count][:count]


def batch(tokens: int, each: int) -> list[list[int]]:
    return [ids(min(each, tokens - start), start // each) for start in range(0, tokens, each)]


def padded(size: int) -> bytes:
    return (json.dumps(SHORT | {"user": ""})[:-2].ljust(size - 2, "a") + '"}').encode()


def compressed(size: int) -> bytes:
    """White space in front makes up the size. A gzip file may be several, one after another."""
    mebibytes = (size - 100) >> 20
    spaces = gzip.compress(b" " * 2**20) * mebibytes
    return spaces + gzip.compress(padded(size - (mebibytes << 20)))


def logprobs(max_tokens: int) -> Json:
    asked = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}
    return ENDLESS | asked | {"max_tokens": max_tokens}


def echo(count: int, **fields: Any) -> Json:
    """Samples repeat the prompt's logprobs, so the reply is large though the prompt is short."""
    asked = {"prompt": ids(-(-count // (21 * 64))), "n": 64, "echo": True, "logprobs": 20}
    return asked | {"max_tokens": 1} | fields


def replay(tokens: int) -> bytes:
    """What the router sends to the worker that takes over a stream."""
    task = Task([Prompt([5, 6])], Sampling(tokens + 1), stream=True)
    return msgspec.msgpack.encode(routed.Assignment(task, sent=[[END_OF_TEXT] * tokens]))


def nested(levels: int) -> Json:
    value: Any = 0
    for _ in range(levels - 1):
        value = [value]
    return SHORT | {"user": value}


def schema(size: int) -> Json:
    """A schema of `size` bytes as JSON, with a described property for each kilobyte."""
    described = {"type": "string", "description": "d" * 900}
    outline = {"title": "", "properties": {f"p{n}": described for n in range(size // 1000)}}
    padding = size - len(json.dumps(outline, separators=(",", ":")))
    return SHORT | {"guided_json": outline | {"title": "t" * padding}}


ECHO_LIMIT = limits.MAX_PROMPT_LOGPROBS // (21 * 64) * 21 * 64
CASES = [
    Case("body, bytes", 100_000, MAX_BODY_BYTES, padded),
    Case(
        "gzip body, inflated bytes",
        100_000,
        MAX_BODY_BYTES,
        compressed,
        past=1 << 30,
        headers={"Content-Encoding": "gzip"},
    ),
    Case(
        "top-level fields",
        20,
        MAX_FIELDS,
        lambda size: SHORT | {f"{number:x}": 0 for number in range(size - len(SHORT))},
        past=700_000,
        patience=10,
    ),
    Case(
        "values",
        2000,
        MAX_VALUES - 10,
        lambda size: SHORT | {"user": [[]] * size},
        past=2**21,
        patience=10,
    ),
    Case("levels of nesting", 4, MAX_DEPTH, nested, past=100),
    Case(
        "messages",
        200,
        limits.MAX_MESSAGES,
        lambda size: {"messages": HELLO * size, "max_tokens": 1},
        CHAT,
        past=39_000,
        patience=4,
    ),
    Case(
        "tools",
        20,
        512,
        lambda size: {
            "messages": HELLO,
            "max_tokens": 2,
            "tools": [{"type": "function", "function": {"name": f"f{n}"}} for n in range(size)],
        },
        CHAT,
    ),
    Case(
        "regex, characters, six at once",
        100,
        1 << 16,
        lambda size: SHORT | {"guided_regex": "a" * size},
        past=1 << 20,
        copies=lambda size: 6,
    ),
    Case("schema, bytes", 4000, 2_000_000, schema, past=4_000_000, patience=20),
    Case(
        "cache_salt with 100 prompts, characters",
        64,
        limits.MAX_SALT_LENGTH,
        lambda size: SHORT | {"prompt": ["Hello"] * 100, "cache_salt": "s" * size},
        past=7_000_000,
    ),
    Case(
        "logit_bias with n 127, entries",
        300,
        49_152,  # the whole vocabulary
        lambda size: SHORT | {"n": 127, "logit_bias": dict.fromkeys(range(size), 1)},
        past=limits.MAX_LOGIT_BIASES + 1,
    ),
    Case(
        "stop strings of 1,024 characters with n 128",
        4,
        64,
        lambda size: SHORT | {"n": 128, "stop": [f"{n:a>1024}" for n in range(size)]},
    ),
    Case(
        "stop_token_ids with n 128",
        4,
        limits.MAX_STOP_TOKENS,
        lambda size: SHORT | {"n": 128, "min_tokens": 2, "stop_token_ids": list(range(size))},
    ),
    Case(
        "requests of 200 tokens at once",
        64,
        PLACES - 1,  # The bystander has one.
        lambda size: SHORT | {"prompt": ids(200, size), "prompt_logprobs": 0},
        past=2 * PLACES,
        patience=20,
        copies=lambda size: size,
    ),
    Case(
        "chats of 15,000 characters at once",
        64,
        PLACES - 1,
        lambda size: {"messages": [{"role": "user", "content": text(15_000)}], "max_tokens": 2},
        CHAT,
        past=2 * PLACES,
        patience=10,
        copies=lambda size: size,
    ),
    Case(
        "prompts",
        32,
        limits.MAX_CHOICES,
        lambda size: SHORT | {"prompt": batch(8 * size, 8)},
        patience=4,
    ),
    Case(
        "token ids in prompts of 2,500",
        50_000,
        limits.MAX_PROMPT_TOKENS,
        lambda size: SHORT | {"prompt": batch(size, 2500)},
        patience=3,
    ),
    Case(
        "text in 1,024 prompts, characters",
        100_000,
        8150 * 1024,
        lambda size: SHORT | {"prompt": [text(size // 1024)] * 1024},
        past=MAX_BODY_BYTES,
        patience=3,
        patience_at_limit=10,
    ),
    Case(
        "8 prompts with n 128, tokens in each",
        1000,
        CONTEXT - 2,
        lambda size: SHORT | {"prompt": batch(8 * size, size), "n": 128},
    ),
    Case(
        "requests of 8 prompts of 130,000 tokens with n 128",
        1,
        8,
        lambda size: SHORT | {"prompt": batch(8 * 130_000, 130_000), "n": 128},
        past=12,
        patience=5,
        copies=lambda size: size,
    ),
    Case(
        "whole chat with n 128 and 20 logprobs, max_tokens",
        45,
        limits.MAX_REPLY_BYTES // (128 * token_bytes(20)),
        logprobs,
        CHAT,
        patience=60,
        patience_at_limit=10,
    ),
    Case(
        "streamed chat with n 128 and 20 logprobs, max_tokens",
        45,
        CONTEXT - 100,
        lambda size: logprobs(size) | {"stream": True},
        CHAT,
        past=CONTEXT,
    ),
    Case(
        "replay after a failover, tokens without text",
        2000,
        CONTEXT - 3,
        replay,
        routed.GENERATE + COMPLETIONS,
        patience=4,
    ),
    Case("prompt logprobs, whole", 21 * 64 * 20, ECHO_LIMIT, echo, patience=10),
    Case(
        "prompt logprobs, streamed",
        21 * 64 * 20,
        ECHO_LIMIT,
        lambda size: echo(size, stream=True),
        patience=10,
    ),
    Case(
        "/tokenize, characters",
        100_000,
        MAX_BODY_BYTES - 20,
        lambda size: {"prompt": text(size)},
        "/tokenize",
        past=MAX_BODY_BYTES,
        patience=15,
    ),
    Case(
        "/tokenize, characters in one word",
        1000,
        512 << 10,
        lambda size: {"prompt": "a" * size},
        "/tokenize",
        past=MAX_BODY_BYTES - 20,
        patience=15,
    ),
    Case(
        "/detokenize, ids",
        30_000,
        limits.MAX_LIST_LENGTH,
        lambda size: {"tokens": [12_345] * size},
        "/detokenize",
        patience=10,
    ),
]


class Watched:
    """A server's process, with its stalls and its memory."""

    def __init__(self, server: Server, report: Path) -> None:
        self.server = server
        self.peak = 0
        self._report = report
        self._process = psutil.Process(server.process.pid)

    def memory(self) -> int:
        self.peak = max(self.peak, resident := self._process.memory_info().rss)
        return resident

    def reset(self) -> None:
        self.peak = 0
        os.truncate(self._report, 0)

    def stalls(self) -> list[tuple[float, str]]:
        """The seconds and the cause of each stall since `reset`, the longest first."""
        lines = (line.partition(" ") for line in self._report.read_text().splitlines())
        return sorted(((float(seconds), cause) for seconds, _, cause in lines), reverse=True)


class Bench:
    def __init__(self, servers: Servers, folder: Path, cap: int) -> None:
        def start(name: str, *words: object) -> Watched:
            program = [sys.executable, "-m", "benchmarks.stalls", str(folder / name)]
            return Watched(servers.start(*words, program=program), folder / name)

        model = make_tiny("granitemoe", folder / "model", max_position_embeddings=CONTEXT)
        flags = "--threads=1", "--kv-transfer-config.kv_role=kv_both"
        prefill, decode = (start(name, "serve", model, *flags) for name in ("prefill", "decode"))
        ports = "--prefiller-ports", prefill.server.port, "--decoder-ports", decode.server.port
        router = start("router", "router", *ports, "--health-timeout=5", "--split-threshold", 128)
        self.processes = {"router": router, "prefill": prefill, "decode": decode}
        self.router = router.server
        self._cap = cap
        self._marked_down = False
        self._longest_gap = 0.0

    async def measure(self, case: Case, size: int, explain: bool) -> bool:
        """Prints a row of the table, and returns whether the targets were met."""
        body = case.body(size)
        data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
        for process in self.processes.values():
            process.reset()
        self._marked_down, self._longest_gap = False, 0.0
        async with self._with_bystander():
            asking = (self._ask(case, size, data) for _ in range(case.copies(size)))
            statuses = sorted(set(await asyncio.gather(*asking)))
            while any(worker["requests"] > 1 for worker in await self.router.ok("/workers")):
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.6 if len(data) > 1e6 or "left" in statuses else 0.1)
        stalls = {name: process.stalls() for name, process in self.processes.items()}
        longest = [found[0][0] if found else 0 for found in stalls.values()]
        cells = [
            case.name,
            f"{size:,}",
            ", ".join(statuses),
            "yes" if self._marked_down else "no",
            " / ".join(f"{seconds * 1e3:.0f}" if seconds else "<5" for seconds in longest),
            f"{self._longest_gap:.2f}",
            " / ".join(f"{process.peak >> 20}" for process in self.processes.values()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        for name, found in stalls.items():
            for seconds, cause in found[: 3 * explain]:
                if seconds > MOST_STALL_SECONDS / 2:
                    print(f"    {name}, {seconds * 1e3:.0f} ms: {cause}", flush=True)
        return not self._marked_down and max(longest) <= MOST_STALL_SECONDS

    async def _ask(self, case: Case, size: int, data: bytes) -> str:
        patience = (size == case.limit and case.patience_at_limit) or case.patience
        if size > case.limit and case.copies(size) == 1:
            patience = REFUSAL_SECONDS
        internal = case.route.startswith(routed.GENERATE)
        server = self.processes["decode"].server if internal else self.router
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(patience),
                server.open(case.route, data=io.BytesIO(data), headers=case.headers) as reply,
            ):
                async for _ in reply.content.iter_any():
                    pass
                return str(reply.status)
        return "left"

    @contextlib.asynccontextmanager
    async def _with_bystander(self) -> AsyncIterator[None]:
        streaming = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in (self._stream(streaming), self._watch())]
            await streaming.wait()
            yield
            for task in tasks:
                task.cancel()

    async def _stream(self, streaming: asyncio.Event) -> None:
        """One stream follows another, so the wait for a first token counts as a gap too. So
        does the wait for a place, when a case has taken them all."""
        last = time.monotonic()
        try:
            while True:
                async with self.router.open(COMPLETIONS, BYSTANDER) as reply:
                    if reply.status == 429:
                        await asyncio.sleep(0.05)
                        continue
                    assert reply.status == 200, await reply.text()
                    async for line in reply.content:
                        assert not line.startswith(b'data: {"error"'), line
                        if streaming.is_set():
                            self._longest_gap = max(self._longest_gap, time.monotonic() - last)
                        streaming.set()
                        last = time.monotonic()
        finally:
            self._longest_gap = max(self._longest_gap, time.monotonic() - last)

    async def _watch(self) -> None:
        """The cap on memory is kept here, since a cgroup would need privileges."""
        while True:
            for name, process in self.processes.items():
                if process.memory() > self._cap:
                    process.server.process.kill()
                    raise MemoryError(f"The {name} process has passed the cap on memory.")
            self._marked_down |= not await self.all_healthy()
            await asyncio.sleep(0.05)

    async def all_healthy(self) -> bool:
        return all(worker["healthy"] for worker in await self.router.ok("/workers"))

    def memory(self) -> str:
        return " / ".join(f"{process.memory() >> 20}" for process in self.processes.values())


async def run(bench: Bench, arguments: argparse.Namespace) -> bool:
    while not await bench.all_healthy():
        await asyncio.sleep(0.1)
    await bench.router.complete(ids(1000), max_tokens=2)
    before, met = bench.memory(), True
    print("Three figures are those of the router, prefill and decode.\n")
    print(
        "| Request | Size | Status | A worker marked down | Longest stall, ms of CPU "
        "| Bystander's longest gap, s | Peak memory, MiB |\n" + "| --- " * 7 + "|"
    )
    for case in CASES:
        if not arguments.cases or any(word in case.name for word in arguments.cases):
            for size in case.sizes[-2:] if arguments.largest else case.sizes:
                met &= await bench.measure(case, size, arguments.explain)
    await asyncio.sleep(2)
    print(f"\nMemory was {before} MiB before, and is {bench.memory()} MiB after.")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="words from the names of the cases to run")
    parser.add_argument("--memory-cap", type=float, default=2, help="GiB for each process")
    parser.add_argument("--largest", action="store_true", help="only at the limit and past it")
    parser.add_argument("--explain", action="store_true", help="name the longest stalls' causes")
    arguments = parser.parse_args()
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as name, Servers(folder := Path(name)) as servers:
        os.environ["BATON_CACHE_DIR"] = str(folder / "packed")
        bench = Bench(servers, folder, int(arguments.memory_cap * 2**30))
        if not asyncio.run(run(bench, arguments)):
            raise SystemExit("A worker was marked down, or a stall passed 100 ms.")


if __name__ == "__main__":
    main()
