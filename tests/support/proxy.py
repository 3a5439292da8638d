"""The hand-off as an outside proxy speaks it, and a faulty wire to put under any connection."""

import asyncio
import contextlib
import re

from baton.shared.protocol.activity import TIMES_HEADER
from baton.shared.protocol.routed import FRAMES
from tests.support.servers import COMPLETIONS, GREEDY, Client

_TIMES_LINE = f"{TIMES_HEADER}: .*\r\n".encode()
_LAST_CHUNK = re.compile(rb"(^|\r\n)0\r\n\r\n\Z")
ORDER = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


async def ticket_for(prefill, prompt):
    body = GREEDY | {"prompt": prompt, "max_tokens": 1, "min_tokens": 5, "stream": False}
    reply = await prefill.ok(COMPLETIONS, body | {"kv_transfer_params": ORDER})
    return reply["kv_transfer_params"]


class Cut(Exception):
    """Ends a connection after the bytes that it is given."""


class _Hold(Exception):
    """Sends its first bytes, and its other bytes once its event is set."""


@contextlib.asynccontextmanager
async def wire_to(port, new_fault):
    """Yields a client of a relay to `port`. Each connection's replies pass through the coroutine
    function that `new_fault()` gives."""
    tasks = set()

    async def copy(reader, writer, fault=None):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            try:
                while data := await reader.read(1 << 16):
                    try:
                        writer.write(await fault(data) if fault else data)
                    except _Hold as hold:
                        now, later, flowing = hold.args
                        writer.write(now)
                        await flowing.wait()
                        writer.write(later)
                    await writer.drain()
            except Cut as cut:
                writer.write(b"".join(cut.args))

    async def accept(reader, writer):
        tasks.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer, new_fault()))
        tasks.discard(asyncio.current_task())

    with contextlib.closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as relay:
        try:
            yield Client(f"http://127.0.0.1:{relay.sockets[0].getsockname()[1]}")
        finally:
            for task in tasks:
                task.cancel()


@contextlib.asynccontextmanager
async def held_wire(worker, after=0):
    """Yields a relay to `worker`, for a router. While its event `flowing` is not set, it holds back
    all but the first `after` bytes of each answer. So a request lasts as long as a test needs."""
    flowing = asyncio.Event()

    def new_fault():
        left = None

        async def fault(data):
            nonlocal left
            left = after if TIMES_HEADER.encode() in data else left
            if left is None or flowing.is_set():
                left = None
            elif (left := left - len(data)) < 0:
                at, left = left, None  # The connection may be used again.
                raise _Hold(data[:at], data[at:], flowing)
            return data

        return fault

    async with wire_to(worker.port, new_fault) as relay:
        relay.flowing = flowing
        yield relay


async def damaged(data, fault):
    """`fault` is "corrupt", "cut" or "stall"."""
    if fault == "cut":
        raise Cut
    if fault == "stall":
        await asyncio.Event().wait()
    return data[:-1] + bytes([data[-1] ^ 1])


@contextlib.asynccontextmanager
async def faulty_wire(ticket, fault, after=20_000):
    """Yields a ticket that leads through a relay, and an event for when the fault has struck,
    `after` bytes into prefill's replies."""
    struck, passed = asyncio.Event(), 0

    async def strike(data):
        nonlocal passed
        passed += len(data)
        if passed <= after or struck.is_set():
            return data
        struck.set()
        return await damaged(data, fault)

    async with wire_to(ticket["remote_port"], lambda: strike) as relay:
        yield ticket | {"remote_port": relay.port}, struck


@contextlib.asynccontextmanager
async def router_over_cuts(servers, worker, allowance, wires=2, others=()):
    """Its decode workers are so many `wires` to `worker`, and one to each of the `others`. A wire
    cuts a stream that has had `allowance()` bytes."""

    def new_fault():
        left = None

        async def fault(data):
            nonlocal left
            if FRAMES.encode() in data:
                left = allowance()
                data = re.sub(_TIMES_LINE, b"", data)  # Its length varies, and would move the cuts.
            if left is not None and (left := left - len(data)) < 0:
                raise Cut(data[:left])
            left = None if _LAST_CHUNK.search(data) else left  # The connection may be used again.
            return data

        return fault

    async with contextlib.AsyncExitStack() as stack:
        ends = [worker] * wires + [*others]
        relays = [await stack.enter_async_context(wire_to(each.port, new_fault)) for each in ends]
        yield await asyncio.to_thread(servers.router, worker, *relays)
