"""Admission counts what a request costs, and memory returns when large requests have left."""

import asyncio
import contextlib
import gc
from unittest import mock

import psutil
import pytest

from baton.shared.http import housekeeping
from baton.shared.http.admission import BUDGET, ORDINARY, Admission
from baton.shared.machine import return_free_memory
from baton.shared.protocol.errors import ApiError


@pytest.mark.parametrize("name", BUDGET._fields)
def test_large_requests_crowd_out_each_other_but_not_ordinary_ones(name):
    admission, quarter = Admission(100), {name: getattr(BUDGET, name) // 4}
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(admission.admit()).need(**quarter)
        with pytest.raises(ApiError, match=name.replace("_", " ")) as refusal:
            stack.enter_context(admission.admit()).need(**{name: getattr(ORDINARY, name) + 1})
        assert (refusal.value.status, refusal.value.retry_after) == (429, 1)
        stack.enter_context(admission.admit()).need(**ORDINARY._asdict())
        stack.enter_context(admission.admit(under_way=True)).need(**quarter)
    assert not admission.has_large_requests
    with admission.admit() as hold:
        hold.need(**BUDGET._asdict())


def test_a_cost_that_grows_is_counted_once():
    admission = Admission(100)
    with admission.admit() as first, admission.admit() as second:
        for part in (8, 4, 2, 4):
            first.need(reply_bytes=BUDGET.reply_bytes // part)
        second.need(reply_bytes=BUDGET.reply_bytes // 2)
        with pytest.raises(ApiError):
            second.need(reply_bytes=BUDGET.reply_bytes // 2 + 1)


def test_freed_memory_between_live_blocks_goes_back_to_the_system():
    blocks = [b"x" * size for size in [50_000] * 2000]
    blocks = blocks[::50]
    before = psutil.Process().memory_info().rss
    return_free_memory()
    assert before - psutil.Process().memory_info().rss > 50e6


async def test_memory_is_returned_after_large_requests_and_when_idle(monkeypatch):
    monkeypatch.setattr(housekeeping, "TICK_SECONDS", 0)
    monkeypatch.setattr(asyncio, "to_thread", aside := mock.AsyncMock())
    collector = mock.Mock(get_threshold=gc.get_threshold)
    monkeypatch.setattr(housekeeping, "gc", collector)

    async def returns():
        for _ in range(10):
            await asyncio.sleep(0)  # With no thread and no delay, a tick is a turn of the loop.
        full_collections = collector.collect.call_args_list.count(mock.call())
        assert aside.await_args_list == [mock.call(return_free_memory)] * full_collections
        return full_collections

    admission = Admission(100)
    keeping = asyncio.create_task(housekeeping.keep_house(admission))
    with admission.admit():
        with admission.admit() as hold:
            hold.need(samples=128)
            assert await returns() == 0
            assert collector.set_threshold.call_args.args > gc.get_threshold()
        assert await returns() == 1
        assert collector.set_threshold.call_args.args == gc.get_threshold()
        with admission.admit():
            pass
        assert await returns() == 1
    assert await returns() == await returns() == 2
    keeping.cancel()
