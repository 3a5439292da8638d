import asyncio
import threading
import time

import pytest

from baton.shared.engine.step_thread import StepThread


async def test_results_and_errors_come_back_from_another_thread():
    thread = StepThread()
    with pytest.raises(ZeroDivisionError):
        await thread.run(lambda: 1 / 0)
    assert await thread.run(threading.get_ident) != threading.get_ident()
    thread.close()


async def test_closing_waits_for_a_step_that_nobody_awaits_any_more(caplog):
    thread, finished = StepThread(), []
    thread.run(lambda: finished.append(time.sleep(0.05))).cancel()
    thread.close()
    assert finished
    await asyncio.sleep(0.01)
    assert not caplog.records
