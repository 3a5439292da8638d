"""Measures the hand-off on the default model: the time to the first token, and the transfer rate
compared with a bare ZeroMQ copy."""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import zmq

from baton.cli.up import DEFAULT_MODEL
from baton.shared.kv.wire import CHUNK_BYTES
from benchmarks.figures import spread
from tests.support.models import random_tokens
from tests.support.processes import free_port
from tests.support.proxy import ticket_for
from tests.support.servers import Client, Servers

PROMPT = 2048


async def first_token_seconds(server: Client, seed: int) -> float:
    start = time.perf_counter()
    await server.complete(random_tokens(PROMPT, seed), max_tokens=1, logprobs=None)
    return time.perf_counter() - start


async def transfer_rate(prefill: Client, decode: Client, prompt: list[int]) -> tuple[float, int]:
    """Transfers a prompt that is already computed from prefill's blocks to decode's. Returns the
    bytes a second, and the bytes."""

    async def totals() -> tuple[float, float]:
        size = await prefill.metric("baton:kv_sent_bytes_total")
        return size, await decode.metric("baton:kv_transfer_seconds_sum")

    ticket, before = await ticket_for(prefill, prompt), await totals()
    await decode.complete(prompt, max_tokens=1, kv_transfer_params=ticket)
    size, seconds = (now - then for now, then in zip(await totals(), before, strict=True))
    return size / seconds, int(size)


def send_when_asked(port: int) -> None:
    """Serves the bare copy, which sends as many bytes in messages of the same size."""
    socket = zmq.Context().socket(zmq.PAIR)
    socket.bind(f"tcp://127.0.0.1:{port}")
    data = memoryview(b"x" * (1 << 28))
    while size := int(socket.recv()):
        for start in range(0, size, CHUNK_BYTES):
            socket.send(data[start : min(size, start + CHUNK_BYTES)], copy=False)


def bare_rate(socket: "zmq.Socket[bytes]", size: int) -> float:
    start, missing = time.perf_counter(), size
    socket.send(b"%d" % size)
    while missing:
        missing -= len(socket.recv(copy=False))
    return size / (time.perf_counter() - start)


async def report(servers: Servers, flags: list[str], rounds: int, transfers: int) -> None:
    flags = [*flags, "--no-enable-prefix-caching"]
    split, colocated = (
        servers.split(DEFAULT_MODEL, flags, flags),
        servers.start("serve", DEFAULT_MODEL, *flags),
    )
    pairs = [
        [await first_token_seconds(server, seed) for server in (split.router, colocated)]
        for seed in range(1 + rounds)
    ][1:]  # after a warm-up
    if pairs:
        print(f"First token: {statistics.median(b for _, b in pairs):.2f} s colocated.", end=" ")
        print(f"Split over that: {spread([a / b for a, b in pairs], 3)}")

    port, rates = free_port(), []
    multiprocessing.get_context("spawn").Process(
        target=send_when_asked, args=[port], daemon=True
    ).start()
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.connect(f"tcp://127.0.0.1:{port}")
        for seed in range(1 + transfers):
            rate, size = await transfer_rate(
                split.prefill, split.decode, random_tokens(PROMPT, seed)
            )
            rates.append((rate, bare_rate(socket, size)))
    print(f"Bare ZeroMQ: {statistics.median(b for _, b in rates[1:]) / 1e9:.2f} GB/s.", end=" ")
    print(f"KV transfer over that: {spread([a / b for a, b in rates[1:]], 3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["w8a8", "w4a8"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--transfers", type=int, default=7)
    arguments = parser.parse_args()
    flags = ["-q", arguments.quantization] if arguments.quantization else []
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
        asyncio.run(report(servers, flags, arguments.rounds, arguments.transfers))


if __name__ == "__main__":
    main()
