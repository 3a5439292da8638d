"""Measures conversations of several turns with the default model, on two prefill and two decode
workers, with and without cache-aware routing."""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from baton.cli.up import DEFAULT_MODEL
from baton.router.options import RouterOptions
from tests.support.servers import CHAT, Client, Servers

SETUPS = {
    "Default": [],
    "Round robin": ["--policy", "round_robin"],
    "No cache on decode": ["--decode-args", "--no-enable-prefix-caching"],
}
OPENING, FOLLOW_UP, ANSWER = 3000, 400, 16  # characters, characters and tokens


async def turn(fleet: Client, messages: list[dict[str, str]], text: str) -> float:
    """Adds a question and its answer. Returns the seconds to the first token."""
    messages.append({"role": "user", "content": text})
    body = {"messages": messages, "max_tokens": ANSWER, "temperature": 0, "stream": True}
    start, times, answer = time.perf_counter(), [], ""
    async with fleet.open(CHAT, body) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                answer += json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]["content"]
    messages.append({"role": "assistant", "content": answer})
    return times[0] - start


async def megabytes_moved(fleet: Client) -> float:
    return float(await fleet.metric("baton:kv_sent_bytes_total")) / 1e6


async def converse(
    fleets: list[Client], users: int, turns: int
) -> tuple[list[list[float]], list[float]]:
    """Users speak one at a time, in random order, and to each fleet in turn. Returns, for each
    fleet, the later turns' seconds to the first token and the first turns' megabytes of KV sent."""
    rng, texts = random.Random(0), [text for text in topics.values() if len(text) > 5000]
    histories: list[list[list[dict[str, str]]]] = [[[] for _ in range(users)] for _ in fleets]
    later: list[list[float]] = [[] for _ in fleets]
    for number in range(turns):
        for user in rng.sample(range(users), users):
            end = OPENING + number * FOLLOW_UP
            text = texts[user][end - FOLLOW_UP if number else 0 : end]
            for fleet, history, seconds in zip(fleets, histories, later, strict=True):
                taken = await turn(fleet, history[user], text)
                seconds += [taken] if number else []
        if number == 0:
            opening = [await megabytes_moved(fleet) for fleet in fleets]
    assert all(history == histories[0] for history in histories)
    return later, opening


async def report(servers: Servers, arguments: argparse.Namespace) -> None:
    common = "up", DEFAULT_MODEL, "-q", "w8a8", "--prefill", 2, "--decode", 2
    common += "--split-threshold", RouterOptions.split_threshold
    fleets = [servers.start(*common, *flags) for flags in SETUPS.values()]
    later, opening = await converse(fleets, arguments.users, arguments.turns)
    print("| Setup | Later turns' first token, ms: median | Mean | KV, MB: later turns | All |")
    print("| --- " * 5 + "|")
    for name, fleet, seconds, first in zip(SETUPS, fleets, later, opening, strict=True):
        moved = await megabytes_moved(fleet)
        median, mean = 1000 * statistics.median(seconds), 1000 * statistics.mean(seconds)
        print(f"| {name} | {median:.0f} | {mean:.0f} | {moved - first:.0f} | {moved:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--turns", type=int, default=6)
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        asyncio.run(report(servers, parser.parse_args()))


if __name__ == "__main__":
    main()
