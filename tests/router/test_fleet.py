"""The router and the state of its workers."""

import asyncio
import json
import signal

from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS, GREEDY, wait_for

PROMPT = random_tokens(50)


async def test_requests_go_on_while_any_decode_worker_lives(servers, tiny):
    prefill, *decoders = [servers.worker(tiny, "kv_both") for _ in range(3)]
    router = servers.router(prefill, *decoders, flags=["--health-timeout", 5])
    counts = {"status": "ok", "prefill_instances": 1, "decode_instances": 2}
    assert await router.ok("/healthcheck") == counts
    expected = await router.choices(PROMPT)

    decoders[0].process.kill()
    assert await router.choices(PROMPT) == expected
    prefill.process.send_signal(signal.SIGSTOP)
    assert await router.choices(PROMPT) == expected
    prefill.process.kill()
    assert await router.metric("baton:failovers_total") >= 1
    assert [worker["healthy"] for worker in router.workers()] == [False, False, True]

    endless = GREEDY | {"prompt": PROMPT, "max_tokens": 100_000, "stream": True}
    async with router.open(COMPLETIONS, endless) as reply:
        decoders[1].process.kill()
        *_, last, done, _ = (await reply.text()).split("\n\n")
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == 503
    assert done == "data: [DONE]"

    await asyncio.to_thread(wait_for, lambda: not router.workers()[2]["healthy"])
    assert (await router.call("/health"))[0] == 503
    status, reply = await router.call(COMPLETIONS, {"prompt": PROMPT})
    assert status == 503
    assert decoders[1].url in reply["error"]["message"]
