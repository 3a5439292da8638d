"""Measures the prefix cache on disk with the default model in int8: a long prompt after a restart,
the cost of writing, and agents whose conversations outgrow the pool, beside llama.cpp's server."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from baton import client
from baton.cli.up import DEFAULT_MODEL
from baton.supervisor import temporary
from benchmarks import peer, serving
from benchmarks.figures import ratios, spread

UP = ["up", DEFAULT_MODEL, "--quantization=w8a8"]
AGENTS, FOLLOW_UP, ANSWER = 8, 64, 8
# By default, llama.cpp also keeps 8 GiB of prompts in memory outside its KV cache.
PEER_CACHES = {"the same memory": "--cache-ram 0", "8 GiB more memory": "--cache-ram 8192"}


def tokens(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 40_000), k=count)


@contextlib.contextmanager
def with_disk(parent: Path | None) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield [*UP, f"--prefix-cache-dir={folder}"]


async def first_token(
    session: aiohttp.ClientSession, url: str, prompt: list[int]
) -> tuple[float, str]:
    """Returns the seconds to the first token, and the answer's text and logprobs."""
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    start, chunks = time.perf_counter(), []
    async with session.post(
        f"{url}/v1/completions", json=body | {"stream": True, "logprobs": 1}
    ) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                chunks.append((time.perf_counter() - start, str(json.loads(line[6:])["choices"])))
    return chunks[0][0], "".join(text for _, text in chunks)


async def restart(session: aiohttp.ClientSession, arguments: argparse.Namespace) -> None:
    with with_disk(arguments.folder) as words:
        runs = []
        for _ in range(1 + arguments.rounds):
            async with temporary.running(session, words) as url:
                await first_token(session, url, tokens(16, "warm-up"))
                runs.append(await first_token(session, url, tokens(8000, "long")))
            leave_the_page_cache(Path(words[-1].partition("=")[2]))
    (cold, *warm), answers = zip(*runs, strict=True)
    assert len(set(answers)) == 1
    print(f"8,000 tokens: {cold:.1f} s cold, {spread(warm, 2)} s after a restart, which is")
    print(f"{spread([cold / each for each in warm], 0)} times sooner, with the same logprobs.")


def leave_the_page_cache(folder: Path) -> None:
    for file in folder.glob("*/*"):
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def writing(session: aiohttp.ClientSession, arguments: argparse.Namespace) -> None:
    rates: dict[str, list[float]] = {}
    with with_disk(arguments.folder) as words:
        async with temporary.running(session, words) as on, temporary.running(session, UP) as off:
            for url in (on, off):
                await serving.measure(session, url, serving.Work(512, 8, 1, 1), "warm-up")
            for number in range(arguments.rounds):
                for url in (on, off) if number % 2 else (off, on):
                    result = await serving.measure(session, url, serving.WORKS["short"], number)
                    rates.setdefault(url, []).append(result["output_throughput"])
    print(
        f"Throughput while writing, over that without: {spread(ratios(rates[on], rates[off]), 3)}"
    )


async def later_turns(
    session: aiohttp.ClientSession, url: str, arguments: argparse.Namespace
) -> float:
    """The agents take turns. Returns the median seconds to the first token after the first turn."""
    seconds = []
    for turn in range(arguments.turns):
        for agent in range(AGENTS):
            prompt = tokens(arguments.opening + turn * FOLLOW_UP, agent)
            seconds.append((await first_token(session, url, prompt))[0])
    return statistics.median(seconds[AGENTS:])


async def agents(session: aiohttp.ClientSession, arguments: argparse.Namespace) -> None:
    longest = arguments.opening + arguments.turns * FOLLOW_UP
    blocks = AGENTS * longest // 4 // 16
    with with_disk(arguments.folder) as words:
        async with temporary.running(
            session, [*words, f"--num-gpu-blocks-override={blocks}"]
        ) as url:
            ours = await later_turns(session, url, arguments)
    print(f"Baton: {ours:.2f} s", flush=True)
    llama = peer.peers(arguments, peer.gguf_file(arguments, DEFAULT_MODEL, "Q8_0"))[0]
    for name in arguments.peer_caches:
        work, flags = serving.Work(longest, 0, AGENTS // 4, 0), f"-fa off {PEER_CACHES[name]}"
        async with serving.peer_server(session, llama, work, flags) as url:
            theirs = await later_turns(session, url, arguments)
        print(f"llama.cpp with {name}: {theirs:.2f} s, or {theirs / ours:.1f} times", flush=True)


PARTS = {"restart": restart, "writing": writing, "agents": agents}


async def run(arguments: argparse.Namespace) -> None:
    async with client.new_session(None) as session:
        for name in arguments.parts:
            await PARTS[name](session, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    add("--rounds", type=int, default=3)
    add("--opening", type=int, default=2000, help="tokens of each agent's first turn")
    add("--turns", type=int, default=3)
    add("--peer-caches", nargs="*", choices=PEER_CACHES, default=list(PEER_CACHES))
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
