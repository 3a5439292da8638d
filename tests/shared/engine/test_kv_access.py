"""Copies of KV blocks, in a worker of one rank."""

import asyncio
import threading
from unittest import mock

import pytest

from baton.shared.kv.pool import BlockHashes
from baton.shared.kv.store import KVStore
from tests.support.engines import LocalLLM, greedy
from tests.support.servers import wait_for


@pytest.mark.parametrize("way", ["read", "write"])
def test_a_slow_copy_holds_its_blocks_but_delays_no_answer(tiny, way):
    began, may_end, copy = threading.Event(), threading.Event(), getattr(KVStore, way)

    def slow(*arguments):
        began.set()
        assert may_end.wait(60)
        return copy(*arguments)

    async def begin_and_leave(core):
        table = pool.reserve(BlockHashes([], ""), 40)
        data = [memoryview(bytearray(20 * kv.row_bytes()))] if way == "write" else []
        copying = asyncio.create_task(getattr(kv, way)(table, 0, 20, *data))
        await asyncio.to_thread(began.wait)
        copying.cancel()
        table.release()

    with LocalLLM(tiny) as llm, mock.patch.object(KVStore, way, slow):
        kv, pool = llm.engine.kv, llm.engine.schedulers[0].pool
        llm.on_its_loop(begin_and_leave)
        (answer,) = llm.generate([[5, 6, 7]], greedy(4), use_tqdm=False)
        assert (len(answer.outputs[0].token_ids), pool.occupied) == (4, 2)
        may_end.set()
        wait_for(lambda: pool.occupied == 0)
