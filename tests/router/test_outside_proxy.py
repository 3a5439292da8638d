"""The real vllm-router, in its prefill/decode mode, in front of Baton's workers."""

import asyncio
import json
import subprocess
import sys

import aiohttp
import numpy as np

from tests.support.processes import free_port
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, Client


async def test_vllm_router_drives_the_workers(servers, tiny, tmp_path):
    prefill, decode = servers.worker(tiny, "kv_producer"), servers.worker(tiny, "kv_consumer")
    lone, proxy = servers.start("serve", tiny), Client(f"http://127.0.0.1:{free_port()}")
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill.url, "--decode", decode.url, "--host", "127.0.0.1"]
    command += ["--port", str(proxy.port), "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", str(free_port())]
    with (
        (tmp_path / "proxy.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not await answers(proxy):
                assert process.poll() is None, (tmp_path / "proxy.log").read_text()
                await asyncio.sleep(0.1)
            body = GREEDY | {"model": tiny, "prompt": "one two three " * 30, "max_tokens": 8}
            whole, direct = [await each.ok(COMPLETIONS, body) for each in (proxy, lone)]
            assert in_fp32(whole["choices"]) == in_fp32(direct["choices"])
            messages = [{"role": "user", "content": "Hello there"}]
            chat = {
                "model": tiny,
                "messages": messages,
                "max_tokens": 8,
                "temperature": 1,
                "seed": 2,
            }
            through, direct = [await each.stream(CHAT, chat) for each in (proxy, lone)]
            assert [c["choices"] for c in through] == [c["choices"] for c in direct]
        finally:
            process.kill()
    assert await decode.metric("baton:prefill_computed_tokens_total") == 2
    await prefill.until_empty()


def in_fp32(value):
    """Logprobs are fp32. The proxy parses a whole reply, and may move a double by its last bit."""
    return json.loads(json.dumps(value), parse_float=np.float32)


async def answers(proxy):
    try:
        async with proxy.open("/health") as reply:
            return reply.ok
    except aiohttp.ClientError:
        return False
