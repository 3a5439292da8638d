"""The hand-off as an outside proxy speaks it, and a faulty wire to put under it."""

import asyncio
import contextlib

from tests.support.servers import COMPLETIONS, GREEDY

ORDER = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


async def ticket_for(prefill, prompt):
    body = GREEDY | {"prompt": prompt, "max_tokens": 1, "min_tokens": 5, "stream": False}
    reply = await prefill.ok(COMPLETIONS, body | {"kv_transfer_params": ORDER})
    return reply["kv_transfer_params"]


@contextlib.asynccontextmanager
async def faulty_wire(ticket, fault, after=20_000):
    """Yields a ticket that leads through a relay, and an event for when the fault has struck.
    `fault` is "corrupt", "cut" or "stall", and strikes `after` bytes into prefill's replies."""
    struck, tasks = asyncio.Event(), []

    async def copy(reader, writer, faulty):
        passed = 0
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(4096):
                passed += len(data)
                if faulty and passed > after and not struck.is_set():
                    struck.set()
                    if fault == "cut":
                        return
                    if fault == "stall":
                        await asyncio.Event().wait()
                    data = bytes([data[0] ^ 1]) + data[1:]
                writer.write(data)
                await writer.drain()

    async def accept(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", ticket["remote_port"])
        tasks.append(asyncio.create_task(copy(reader, far_writer, False)))
        tasks.append(asyncio.create_task(copy(far_reader, writer, True)))

    with contextlib.closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as relay:
        try:
            yield ticket | {"remote_port": relay.sockets[0].getsockname()[1]}, struck
        finally:
            for task in tasks:
                task.cancel()
