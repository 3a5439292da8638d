"""Decides when a server collects its garbage and returns memory to the system."""

import asyncio
import gc

from baton.shared.http.admission import Admission
from baton.shared.machine import return_free_memory

TICK_SECONDS = 0.5
_POSTPONED = 100  # Full collections are so many times rarer while there are large requests.


async def keep_house(admission: Admission) -> None:
    """A full collection visits every token of every request and stops all threads, so it waits
    until the large requests have left. Memory is returned then, and when the server falls idle.
    Meanwhile young objects are collected often, so that few long lists are among them."""
    gc.freeze()  # What was loaded at the start stays, and need not be visited.
    young, middle, old = gc.get_threshold()
    tidied = tidied_large = seen = 0
    try:
        while True:
            await asyncio.sleep(TICK_SECONDS / 10 if admission.has_large_requests else TICK_SECONDS)
            idle, seen = not admission.admitted and admission.ended == seen, admission.ended
            large = admission.has_large_requests
            gc.set_threshold(young, middle, old * _POSTPONED if large else old)
            if large:
                gc.collect(generation=1)
            elif admission.large_ended > tidied_large or (idle and seen > tidied):
                tidied, tidied_large = seen, admission.large_ended
                gc.collect()
                await asyncio.to_thread(return_free_memory)
    finally:
        gc.set_threshold(young, middle, old)
